"""The GPU's solvers for embedding tables."""
