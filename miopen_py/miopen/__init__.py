"""MIOpen's own formats: its wider keys, database files, driver commands and logs."""
