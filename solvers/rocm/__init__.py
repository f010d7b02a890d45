"""What each release of MIOpen would pick on an AMD GPU: its solvers' rules, with none of its kernels."""

from solvers.rocm.catalogue import SOLVERS
from solvers.rocm.target import open_target

__all__ = ["SOLVERS", "open_target"]
