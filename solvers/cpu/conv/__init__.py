"""The convolution solvers: what each accepts, what it costs, and how it cuts the work."""
