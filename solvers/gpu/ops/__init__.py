"""Solvers of the operations between a model's convolutions."""
