"""Work on whole databases: import, export, merge, compare, check and bundle."""
