"""The run directory: its config, its result files, and the migrations from earlier formats."""
