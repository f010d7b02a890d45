"""The Triton kernels of those operations."""
