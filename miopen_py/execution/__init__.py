"""Builds a pick's kernels, and checks each call before it reaches them."""
