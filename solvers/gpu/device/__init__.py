"""The card itself: its figures, and compiling, launching and timing kernels on it."""
