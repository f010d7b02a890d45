"""The processors that this process may use: which, how many, and of what model."""

from __future__ import annotations

import ctypes
import math
import os
import platform
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from miopen_py.errors import tolerating
from miopen_py.system.files import text_of

# PyTorch obeys the first of these that is set.
THREAD_VARIABLES = ("MKL_NUM_THREADS", "OMP_NUM_THREADS")
_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_OPENMP_LIBRARY = re.compile(r"/\S*/lib[gi]?omp[^/\s]*\.so\S*")


def usable_cpus() -> set[int]:
    """The CPUs of this process, even where OpenMP has pinned the calling thread to one of its places."""
    if sys.platform == "win32":
        import psutil

        return set(psutil.Process().cpu_affinity())
    if sys.platform != "linux":
        return set(range(os.cpu_count() or 1))
    mask = os.sched_getaffinity(0)
    places = _openmp_places() if any(name in os.environ for name in _BINDING_VARIABLES) else []
    return mask.union(*places) if mask in places else mask


def _openmp_places() -> list[set[int]]:
    places = []
    with tolerating(OSError, AttributeError):
        for path in set(_OPENMP_LIBRARY.findall(Path("/proc/self/maps").read_text(errors="replace"))):
            openmp = ctypes.CDLL(path, mode=os.RTLD_NOLOAD)
            for place in range(openmp.omp_get_num_places()):
                cpus = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
                openmp.omp_get_place_proc_ids(place, cpus)
                places.append(set(cpus))
    return places


@contextmanager
def unpinned() -> Iterator[None]:
    """Threads and processes that start in this block may use all of `usable_cpus`."""
    usable = usable_cpus()
    mask = os.sched_getaffinity(0) if sys.platform == "linux" else usable
    if mask == usable:
        yield
        return
    try:
        os.sched_setaffinity(0, usable)
        yield
    finally:
        os.sched_setaffinity(0, mask)


def default_threads(environ: Mapping[str, str] = os.environ) -> int:
    """The number of threads that PyTorch uses or would use, within the container's quota."""
    asked = _asked_threads(environ)
    torch_threads = getattr(sys.modules.get("torch"), "get_num_threads", None)
    # PyTorch has read the variables that the process began with, and `set_num_threads` overrules them.
    if torch_threads is not None and asked in (None, _ASKED_AT_IMPORT):
        threads = torch_threads()
    else:
        threads = min(asked or sys.maxsize, _usable_cores())
    return min(threads, cpu_quota() or threads)


def _asked_threads(environ: Mapping[str, str]) -> int | None:
    # OpenMP takes a list, with a count for each level of nesting.
    counts = (
        re.match(r"\s*\+?0*([1-9][0-9]{0,8})\s*(,|$)", environ.get(name, "")) for name in THREAD_VARIABLES
    )
    return next((int(count[1]) for count in counts if count), None)


_ASKED_AT_IMPORT = _asked_threads(os.environ)


def _usable_cores() -> int:
    """Physical ones. On Apple's chips PyTorch counts only the performance cores."""
    if sys.platform == "linux":
        return len(set(map(_core_of, usable_cpus())))
    import psutil

    cores = int(sysctl("hw.perflevel0.physicalcpu") or 0) or psutil.cpu_count(logical=False)
    return min(len(usable_cpus()), cores or sys.maxsize)


@cache
def _core_of(cpu: int) -> str:
    """The same for the hardware threads of one core."""
    return text_of(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")) or str(cpu)


def cpu_quota(process: Path = Path("/proc/self")) -> int | None:
    """The CPUs' worth of time that the strictest of a process's control groups allows, rounded up."""
    quotas = []
    for group in _cpu_groups(process):
        limit = text_of(group / "cpu.max") or " ".join(
            text_of(group / f"cpu.cfs_{part}_us") for part in ("quota", "period")
        )
        if match := re.fullmatch(r"([1-9]\d*) ([1-9]\d*)", limit):
            quotas.append(math.ceil(int(match[1]) / int(match[2])))
    return min(quotas, default=None)


def _cpu_groups(process: Path) -> Iterator[Path]:
    """The directories of its groups and of their ancestors, in either version of the hierarchy."""
    memberships = re.findall(r"^\d+:((?:[^:]*,)?cpu(?:,[^:]*)?|):(.*)$", text_of(process / "cgroup"), re.M)
    groups = {"cgroup" if controllers else "cgroup2": Path(path) for controllers, path in memberships}
    mounts = re.findall(
        r"^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$", text_of(process / "mountinfo"), re.M
    )
    for root, mount, version, options in mounts:
        if version in groups and (version == "cgroup2" or "cpu" in options.split(",")):
            # A container may see only its own part of the hierarchy.
            inside = groups[version].relative_to(root) if groups[version].is_relative_to(root) else Path()
            yield from (Path(mount, group) for group in (inside, *inside.parents))


@cache
def processor_name() -> str:
    """The first processor's, as one word. Virtual machines blur it, so its family and model follow."""
    name = re.sub(r"\((R|TM)\)|@.*?Hz", "", " ".join(_processor_words()))
    return "-".join(re.findall(r"\w+", name)) or platform.machine()


def _processor_words() -> list[str]:
    if sys.platform == "darwin":
        return [sysctl(f"machdep.cpu.{field}") for field in ("brand_string", "family", "model")]
    if sys.platform == "win32":  # such as "AMD64 Family 25 Model 17 Stepping 1, AuthenticAMD"
        return [re.sub(r"Stepping \w+", "", os.environ.get("PROCESSOR_IDENTIFIER", ""))]
    with tolerating(OSError):
        with Path("/proc/cpuinfo").open(errors="replace") as file:
            first = file.read(4096).split("\n\n")[0]
        fields = dict(re.findall(r"^(.+?)\s*: (.*)$", first, re.MULTILINE))
        return [fields.get(key, "") for key in ("model name", "cpu family", "model", "CPU part")]
    return []


@cache
def sysctl(name: str) -> str:
    """A figure or a name that macOS gives for the machine. Empty if it has none, and on other systems."""
    if sys.platform != "darwin":
        return ""
    import subprocess

    return subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True).stdout.strip()
