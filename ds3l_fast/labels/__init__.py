"""Label tables: parsing (table_parser.py), matching rows to files, editing, and overriding predictions."""
