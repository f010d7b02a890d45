"""Backward weights, with the sum over the pixels split into slices."""
