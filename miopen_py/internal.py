"""Private names that the built-in solvers may import. Any of them may change in any release."""

from miopen_py.problems.concat import ConcatProblem
from miopen_py.problems.copy import CopyProblem
from miopen_py.problems.elementwise import ElementwiseProblem
from miopen_py.problems.norm import NormProblem
from miopen_py.problems.operation import OperationProblem
from miopen_py.problems.pool import PoolProblem
from miopen_py.problems.reduce import ReduceProblem
from miopen_py.problems.resize import ResizeProblem
from miopen_py.problems.terms import OPS, Term
from miopen_py.problems.view import View

__all__ = [
    "OPS",
    "ConcatProblem",
    "CopyProblem",
    "ElementwiseProblem",
    "NormProblem",
    "OperationProblem",
    "PoolProblem",
    "ReduceProblem",
    "ResizeProblem",
    "Term",
    "View",
]
