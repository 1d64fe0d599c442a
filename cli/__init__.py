"""The `ds3l` command. It only parses arguments and prints results."""
