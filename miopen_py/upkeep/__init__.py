"""Work on whole databases: import, export, merge, compare and check."""
