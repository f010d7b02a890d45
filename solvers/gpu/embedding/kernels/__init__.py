"""The Triton kernels of embedding tables."""
