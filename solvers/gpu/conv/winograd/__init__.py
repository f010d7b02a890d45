"""Winograd's F(m, 3) along one or two axes, around the implicit GEMM of the other axes."""
