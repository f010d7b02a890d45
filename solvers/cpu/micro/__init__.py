"""Microkernels, packing and epilogues. They know records and memory, and nothing of problems."""
