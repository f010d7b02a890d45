"""Picks, tunes and runs the fastest correct convolution."""

import importlib

from miopen_py.api import CommandBuffer, explain, find_convolution, find_embedding, get_solutions, learn, tune
from miopen_py.contracts.dtypes import ITEM_SIZES, numpy_dtype
from miopen_py.contracts.heuristic import Heuristic, Suggestion
from miopen_py.contracts.host import HostRuntime
from miopen_py.contracts.problem import Operand, Problem
from miopen_py.contracts.rules import SelectionRules
from miopen_py.contracts.solver import (
    WTI_CK,
    WTI_COMPUTED_MIN,
    WTI_NAIVE,
    WTI_UNKNOWN,
    Config,
    Context,
    Plan,
    Refusal,
    Solver,
    Traits,
)
from miopen_py.contracts.target import Identity, Runtime, Step, Target, TargetRequest
from miopen_py.convolving import convolve
from miopen_py.errors import (
    BadOperand,
    BadProblem,
    BadSetting,
    BoundsWarning,
    DatabaseError,
    DatabaseWarning,
    Error,
    NoSolution,
    PerformanceWarning,
    PluginWarning,
    SolverError,
    Warning,
    WorkloadWarning,
)
from miopen_py.execution.command import Command
from miopen_py.execution.command_buffer import Segment
from miopen_py.execution.solution import BoundSolution, Solution
from miopen_py.execution.unfused import UnfusedSolver
from miopen_py.handle import Handle, Stats
from miopen_py.miopen.commands import driver_command
from miopen_py.miopen.names import MiopenDevice, MiopenFile
from miopen_py.moved import forward_old_paths as _forward_old_paths
from miopen_py.problems.conv.fusion import Fusion
from miopen_py.problems.conv.keys import KeyFields
from miopen_py.problems.conv.miopen_only import MiopenOnlyProblem
from miopen_py.problems.conv.problem import ConvProblem, FusedConvProblem
from miopen_py.problems.embedding.problem import EmbeddingProblem
from miopen_py.registry.plugins import load_plugin
from miopen_py.registry.solvers import Registry, register
from miopen_py.selection.explanation import Candidate, Explanation
from miopen_py.tuning.report import TuningInterrupted, TuningReport
from miopen_py.version import __version__
from miopen_py.workloads.files import load_workload, save_workload
from miopen_py.workloads.workload import Workload

__all__ = [
    "ITEM_SIZES",
    "WTI_CK",
    "WTI_COMPUTED_MIN",
    "WTI_NAIVE",
    "WTI_UNKNOWN",
    "BadOperand",
    "BadProblem",
    "BadSetting",
    "BoundSolution",
    "BoundsWarning",
    "Candidate",
    "Command",
    "CommandBuffer",
    "Config",
    "Context",
    "ConvProblem",
    "DatabaseError",
    "DatabaseWarning",
    "EmbeddingProblem",
    "Error",
    "Explanation",
    "FusedConvProblem",
    "Fusion",
    "Handle",
    "Heuristic",
    "HostRuntime",
    "Identity",
    "KeyFields",
    "MiopenDevice",
    "MiopenFile",
    "MiopenOnlyProblem",
    "NoSolution",
    "Operand",
    "PerformanceWarning",
    "Plan",
    "PluginWarning",
    "Problem",
    "Refusal",
    "Registry",
    "Runtime",
    "Segment",
    "SelectionRules",
    "Solution",
    "Solver",
    "SolverError",
    "Stats",
    "Step",
    "Suggestion",
    "Target",
    "TargetRequest",
    "Traits",
    "TuningInterrupted",
    "TuningReport",
    "UnfusedSolver",
    "Warning",
    "Workload",
    "WorkloadWarning",
    "__version__",
    "convolve",
    "driver_command",
    "explain",
    "find_convolution",
    "find_embedding",
    "get_solutions",
    "learn",
    "load_plugin",
    "load_workload",
    "numpy_dtype",
    "register",
    "save_workload",
    "tune",
]

_forward_old_paths()


def __getattr__(name: str) -> object:
    if name not in ("testing", "torch"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
