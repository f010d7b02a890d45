"""The contract between the framework and a family of hardware."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import attrs
import numpy as np

from miopen_py.contracts.problem import Operand, Problem
from miopen_py.contracts.rules import SelectionRules
from miopen_py.errors import Error


@attrs.frozen(kw_only=True)
class TargetRequest:
    """What a handle gives to a family's `open_target`. Families never read `os.environ` themselves."""

    name: str
    threads: int
    cache_dir: Path  # compiled kernels are kept below it; it may be missing or read-only
    bundled_caches: tuple[Path, ...] = ()  # read-only copies of such a directory, searched first
    system_db: Path | None = None  # the handle's, if it was given one that is a file or directory
    tunanet: Path | None = None  # the handle's argument
    environ: Mapping[str, str] = attrs.field(factory=dict, repr=False)


@attrs.frozen(kw_only=True)
class Identity:
    """The hardware that a find-db record belongs to.

    `name` is unique. Hardware of one `architecture` borrows records: the same `model` first, then the
    nearest number of `units` (threads or multiprocessors). An empty architecture never borrows.
    """

    name: str
    architecture: str = ""
    model: str = ""
    units: int = 1


@attrs.frozen
class Step:
    """One command with all its arguments. `launches` gives the same call as native records, if it can."""

    run: Callable[[], Any]
    launches: Callable[[], Any] | None = None


class Runtime(ABC):
    """Holds arrays and runs kernels on one device. Every method is safe to call from many threads."""

    # Kernels built so far; loading one from a cache does not count.
    compiles: int = 0
    # Above 1, the tuner hands many candidates' kernels to one `compile` call ahead of their trials.
    parallel_compiles: int = 1

    @abstractmethod
    def acceptor(self, operand: Operand) -> Callable[[Any], Any]:
        """A function that returns its argument ready for a kernel, or raises `BadOperand`.

        It checks device, type and shape. A read operand that is not contiguous or not aligned is
        copied; a written or updated one is refused, as is a read-only one. It runs on every call.
        """

    @abstractmethod
    def allocator(self, operand: Operand) -> Callable[[], Any]:
        """A function that returns a new, uninitialised array."""

    @abstractmethod
    def overlaps(self, first: Any, second: Any) -> bool:
        """Whether two arrays, possibly strided, may share memory."""

    @abstractmethod
    def span(self, array: Any) -> tuple[int, int]:
        """The addresses where a contiguous array starts and ends."""

    def range_checker(self, limits: Sequence[int], segments: int) -> Callable[[Any, Any], bool]:
        """A test of integer `values`, cut up by int64 `offsets` into `segments` pieces for each limit.

        It holds if the offsets ascend from 0 or more to the number of values, and every value in the
        pieces of `limits[i]` lies in [-1, limits[i]). It is safe on any contents.
        """
        bounds = np.array(limits, np.int64)

        def check(values: Any, offsets: Any) -> bool:
            values, offsets = self.download(values), self.download(offsets)
            if offsets[0] < 0 or offsets[-1] != len(values) or (offsets[1:] < offsets[:-1]).any():
                return False
            edges = offsets[::segments]
            filled = edges[:-1] < edges[1:]
            largest = np.maximum.reduceat(values, edges[:-1][filled])
            return bool(values[edges[0] :].min(initial=0) >= -1 and (largest < bounds[filled]).all())

        return check

    @abstractmethod
    def take_workspace(self, nbytes: int) -> Any:
        """A private, 64-byte-aligned byte array of exactly that size, until `release_workspace`."""

    def release_workspace(self, workspace: Any) -> None:  # noqa: B027
        """Called once the kernels that use it have been launched."""

    def compile(self, kernels: Sequence[Any]) -> None:  # noqa: B027
        """Make `Plan.kernels` runnable. If some fail, build the others and then raise."""

    def capturing(self) -> bool:
        """Whether launches are being recorded, so that nothing may be measured or synchronised."""
        return False

    def record(self, steps: Sequence[Step]) -> Callable[[], Any]:
        """A function that replays the steps, which have all run before. Recording runs none of them."""
        return lambda: [step.run() for step in steps]

    def synchronize(self) -> None:  # noqa: B027
        """Wait for launched kernels. Raises if a fault has left the device unusable."""

    def is_out_of_memory(self, error: BaseException) -> bool:
        """Whether this exception means that the device has no memory left."""
        return isinstance(error, MemoryError)

    @abstractmethod
    def timer(self, call: Callable[[], Any]) -> Callable[[], float]:
        """A function that takes one measurement of `call`, in ms. `call` has already run once."""

    @abstractmethod
    def upload(self, values: np.ndarray) -> Any:
        """A new device array with these values."""

    @abstractmethod
    def download(self, array: Any) -> np.ndarray:
        """An integer array on the host, which may share its memory."""

    @abstractmethod
    def gather(self, array: Any, indices: np.ndarray) -> np.ndarray:
        """The elements at flat indices, as float64 on the host."""

    @abstractmethod
    def copy(self, source: Any, destination: Any) -> None: ...

    @abstractmethod
    def zero(self, array: Any) -> None: ...

    @abstractmethod
    def poison(self, array: Any) -> None:
        """Fill with NaN: floats as such, bytes with 0xFF, other integers with their minimum."""

    @abstractmethod
    def equal(self, first: Any, second: Any) -> bool: ...

    @abstractmethod
    def largest_difference(self, first: Any, second: Any) -> tuple[float, int]:
        """The largest absolute difference and its flat index, counting a NaN as infinite.

        The arrays have one shape but may differ in type. Integers are compared exactly.
        """


class Target(ABC):
    """One device, as a handle sees it. Subclasses add the hardware figures that their solvers read."""

    # What `Solver.target` names.
    family: ClassVar[str]
    default_heuristic: str = "wti"
    rules: SelectionRules = SelectionRules()

    @property
    @abstractmethod
    def identity(self) -> Identity: ...

    @property
    def versions(self) -> Mapping[str, str]:
        """Whatever outdates a measurement when it changes: compilers, drivers, a digest of the kernels."""
        return {}

    @property
    def runtime(self) -> Runtime:
        """Always the same object. Selection never asks for it."""
        raise Error(f"the target {self.identity.name} is selection-only: it cannot run or measure anything")

    @property
    def selection_only(self) -> bool:
        return type(self).runtime is Target.runtime

    @property
    def device(self) -> str:
        """Names the physical device among those of this machine."""
        return self.family

    @property
    def peers(self) -> Sequence[str | Target]:
        """Targets for all the identical local devices that tuning may use at once, if there are several."""
        return ()

    def _vet(self, ctx: Any, problem: Problem, option: Any, kernels: Sequence[Any]) -> bool:
        """Sees each built plan before it serves, and raises if its results are wrong.

        False puts the verdict off, as a capture must: the plan then serves once, and is built again.
        """
        return True

    def ideal_ms(self, problem: Problem) -> float:
        """The numerator of WTI: the larger of arithmetic at the peak and traffic at full bandwidth.

        Zero stands for unknown.
        """
        return 0.0
