"""Convolution through the FFT."""
