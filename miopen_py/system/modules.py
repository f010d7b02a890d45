"""The libraries that the user's program has loaded."""

import sys

# In a tuning worker: the modules of the program that it works for.
parents_modules: set[str] = set()


def is_imported(module: str) -> bool:
    """By the user's program."""
    return sys.modules.get(module) is not None or module in parents_modules
