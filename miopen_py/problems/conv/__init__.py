"""Convolution problems: their fields, keys and reference results."""
