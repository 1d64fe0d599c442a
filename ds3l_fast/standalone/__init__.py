"""All that the exported sorter needs. `export` copies this directory, so it imports neither torch nor other packages.

Import a sibling as `from ds3l_fast.standalone.<module> import <name>`: the export strips that package prefix.
"""
