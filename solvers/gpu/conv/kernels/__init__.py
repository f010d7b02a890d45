"""Triton kernels. They take sizes at run time; `planning` decides what is fixed at compile time.

Coordinates are tuples with an entry per spatial axis, so one kernel serves every rank. Triton builds tuples
only by concatenation, which is why some files switch off a ruff rule and a mypy check.
"""
