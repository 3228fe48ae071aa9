"""Internal: reading users' YAML and JSON files, and saying what is wrong with them."""
