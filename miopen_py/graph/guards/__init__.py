"""A graph stands for a Python function only while everything that the function read is as it was."""
