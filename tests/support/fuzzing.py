"""Damages sound input, and holds whatever reads it to a time and a memory cap."""

import copy
import os
import re
import resource
import signal
import warnings
from contextlib import contextmanager
from pathlib import Path

from hypothesis import Phase, settings
from hypothesis import strategies as st

import miopen_py as mi

CPU_SECONDS = 10
MEMORY_BYTES = 1 << 30

NUMBERS = ["0", "1", "2", "3", "7", "64", "-1", "65536", "2147483647", "4294967296", "9" * 19, "9" * 5000]
ODD_NUMBERS = ["1e400", "1e-320", "1e38", "nan", "inf", "0x10", "1_0", "1.5", "²", "٣", "８"]  # noqa: RUF001
MARKS = [*"-x=;:,+_ .\"'\\{}[]<>|$#%\0\r\n\t\x1b\x85\ufeff\u2028ßİ", "\\\n", "\\ud800", "[" * 2000]
# What JSON and SQLite can both hold.
SCALARS = [None, 0, 1, -1, 2, 2**31, 2**63 - 1, 0.5, 1e-320, 1e308, float("inf"), "", "x", "\0", "[]", "{}"]
VALUES = [*SCALARS, True, 10**400, float("nan"), "\ud800", "AAAA", "////fw==", [], {}, [[]], [0], {"x": {}}]

_TOKEN = re.compile(r"\d+|[A-Za-z_]+|.", re.DOTALL)
_PLACES = st.randoms(use_true_random=True)  # Hypothesis's own numbers would favour the first few places


def examples(count):
    """FUZZ_SCALE=100 runs that many times more. A seed cannot be shrunk."""
    return settings(max_examples=count * int(os.environ.get("FUZZ_SCALE", 1)), phases=[Phase.generate])


@st.composite
def mangled(draw, *samples):
    """A sample with a few of its numbers, words or marks changed, repeated, swapped in or dropped."""
    rng = draw(_PLACES)
    tokens = _TOKEN.findall(rng.choice(samples))
    for _ in range(rng.randint(1, 4)):
        numbers = [at for at, token in enumerate(tokens) if token.isdigit()]
        if numbers and rng.random() < 0.5:  # this often leaves it sound, and so reaches further
            tokens[rng.choice(numbers)] = rng.choice(NUMBERS if rng.random() < 0.8 else ODD_NUMBERS)
            continue
        at, other = rng.randint(0, len(tokens)), _TOKEN.findall(rng.choice(samples))
        piece = other[rng.randrange(len(other)) :][: rng.randint(1, 6)]
        new = rng.choice([[], [rng.choice(MARKS)], piece, piece, ["".join(piece) * 2000]])
        tokens[at : at + rng.choice([0, 1, 1, 3, 30])] = new
    return "".join(tokens)


@st.composite
def mangled_bytes(draw, *samples):
    rng = draw(_PLACES)
    data = bytearray(rng.choice(samples))
    for _ in range(rng.randint(1, 4)):
        at = rng.randint(0, len(data))
        data[at : at + rng.choice([1, 1, 1, 4, len(data)])] = rng.randbytes(rng.choice([0, 1, 1, 1, 4]))
    return bytes(data)


def mangle_json(sample, rng):
    """A copy with one value, at any depth, replaced or removed."""
    parent, name = (root := [copy.deepcopy(sample)]), 0
    while isinstance(inner := parent[name], list | dict) and inner and rng.random() < 0.9:
        parent, name = inner, rng.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
    if parent is not root and rng.random() < 0.2:
        del parent[name]
    elif isinstance(inner, str) and inner and rng.random() < 0.5:
        at = rng.randrange(len(inner))
        parent[name] = inner[:at] + rng.choice("A/9f") * 4 + inner[at + rng.choice([0, 4, 4, 16]) :]
    else:
        parent[name] = rng.choice(VALUES)
    return root[0]


def mangled_json(*samples):
    return _PLACES.map(lambda rng: mangle_json(rng.choice(samples), rng))


class OutOfTime(BaseException):
    """No `except Exception` in the library can swallow it."""


@contextmanager
def capped():
    """Only our own warnings may be raised, and none that blames a solver. The clock counts CPU time."""

    def expire(*details):
        raise OutOfTime

    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits, handler = resource.getrlimit(resource.RLIMIT_AS), signal.signal(signal.SIGPROF, expire)
    resource.setrlimit(resource.RLIMIT_AS, (mapped + MEMORY_BYTES, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        with warnings.catch_warnings(action="error"):
            warnings.simplefilter("ignore", ResourceWarning)  # of other tests' garbage
            warnings.simplefilter("ignore", mi.Warning)
            warnings.simplefilter("error", mi.PluginWarning)
            yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)
