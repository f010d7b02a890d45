"""Where the backward pass keeps its lists. All but the tables' addresses grow with the indices."""

import miopen_py as mi
from solvers.gpu.conv.planning.views import ceil_div, round_up
from solvers.gpu.device.launch import Fixed
from solvers.gpu.embedding import calls
from solvers.gpu.embedding.kernels.bitonic import TILE
from solvers.gpu.embedding.kernels.long_runs import Chunks
from solvers.gpu.embedding.kernels.runs import LONG, Runs
from solvers.gpu.embedding.kernels.sort import Segments, Terms

_CHUNK = 256  # terms
_WIDEST_DIGIT = 9  # bits


def capacity_for(index_count: int) -> int:
    """Whole tiles, and up to 3% more, so that calls of about one size share their launches."""
    return round_up(max(index_count, 1), max(1 << index_count.bit_length() >> 6, TILE.value))


class Workspace:
    """`short` gives short runs a list of their own, and `split` gives long ones their chunks."""

    def __init__(self, problem: mi.EmbeddingProblem, capacity: int, short: bool, split: bool) -> None:
        scratch, vector, tiles = calls.Scratch(), calls.vector_of(problem), capacity // TILE.value
        self.pruned_key = sum(rows for rows, _ in problem.tables)
        key_bits = self.pruned_key.bit_length()
        digit_bits = ceil_div(key_bits, ceil_div(key_bits, _WIDEST_DIGIT))
        self.shifts = range(0, key_bits, digit_bits)
        types = (_integer_type(self.pruned_key), _integer_type(problem.batch * problem.total_dim // vector))

        def terms(scaled: bool) -> Terms:
            keys, places = (scratch.take(capacity, dtype) for dtype in types)
            return Terms(keys, places, scratch.take(capacity, "fp32") if scaled else None)

        def runs(most: int) -> Runs:
            return Runs(scratch.take(1, "int32"), scratch.take(most, "int32"))

        self.addresses = calls.take_addresses(scratch, problem)
        self.unsorted = terms(False)[:2] if problem.weighted else None
        # The passes of the sort take turns with these.
        self.terms = [terms(problem.weighted or problem.pooling == "mean") for _ in range(2)]
        segments = tiles << digit_bits
        counts = (segments + tiles, segments, segments, tiles + 1)
        starts, ranks, moves, firsts = (scratch.take(count, "int32") for count in counts)
        self.segments = Segments(starts, ranks, moves, firsts, tiles, 1 << digit_bits)
        self.short_runs = runs(capacity) if short else None
        most_long = capacity // LONG.value if short else capacity
        self.long_runs, self.long_lengths = runs(most_long), scratch.take(most_long, "int32")
        self.chunks = None
        if split:
            sums = scratch.take(capacity // _CHUNK * max(problem.dims), "fp32")
            self.chunks = Chunks(sums, max(problem.dims) // vector, Fixed(_CHUNK))
        self.nbytes = scratch.nbytes

    @property
    def sorted(self) -> Terms:
        return self.terms[len(self.shifts) % 2]


def _integer_type(largest: int) -> str:
    return "int32" if largest < 2**31 else "int64"
