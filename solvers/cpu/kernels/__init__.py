"""Code generators. They know records and memory, and nothing of problems or solvers."""
