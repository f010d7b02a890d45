"""One step of a strip, in Gluon. A box of pixels goes into registers once, for all its taps and pieces.

Read from shared memory for each product, as Triton would, it holds narrow tiles far below the peak.
"""

# mypy: disable-error-code="assignment, var-annotated"

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from solvers.gpu.conv.kernels.indexing import Strip, meets, source_index, source_indices
from solvers.gpu.conv.kernels.rings import as_matrix, sum_layout

_OPERAND_REGISTERS = 208  # of a thread, for sums and pixels: with more, ptxas serialises the products


@gluon.constexpr_function
def _sources(strip: Strip, half: int | None) -> list[int]:
    """The rows of the source that a strip reads, or that one half of it does."""
    pairs = source_indices(strip).items()
    return sorted({at for (row, _), at in pairs if half in (None, 2 * row // strip[1])})


@gluon.constexpr_function
def source_count(strip: Strip, half: int | None = None) -> int:
    return len(_sources(strip, half))


@gluon.constexpr_function
def source_row(strip: Strip, place: int, half: int | None = None) -> int:
    return _sources(strip, half)[place]


@gluon.constexpr_function
def source_place(strip: Strip, row: int) -> int:
    return _sources(strip, None).index(row)


@gluon.constexpr_function
def _batch(rows: int, columns: int, depth: int) -> int:
    """How many boxes fit in a warp group's registers, beside its sums."""
    return max((_OPERAND_REGISTERS - rows * columns // 2) // (depth // 4), 1)


@gluon.jit
def _take_boxes(
    pixels: gl.shared_memory_descriptor,
    stage: gl.tensor,
    strip: Strip,
    widths: gl.tuple,
    HALF: gl.constexpr,
    FIRST: gl.constexpr,
    COUNT: gl.constexpr,
) -> gl.tuple:
    """Each as the left operand of each piece, all of which share its registers."""
    taken = ()
    for i in gl.static_range(FIRST, min(FIRST + COUNT, source_count(strip, HALF))):
        buffer = pixels.index(stage * source_count(strip) + source_place(strip, source_row(strip, i, HALF)))
        values = as_matrix(buffer).load(gl.DotOperandLayout(0, sum_layout(widths[0]), 2))
        for j in gl.static_range(len(widths)):
            taken += (gl.convert_layout(values, gl.DotOperandLayout(0, sum_layout(widths[j]), 2), True),)
    return taken


@gluon.jit
def multiply_half_strip(
    sums: gl.tuple,
    pixels: gl.shared_memory_descriptor,
    weights: gl.tuple,
    stage: gl.tensor,
    strip: Strip,
    widths: gl.tuple,
    HALF: gl.constexpr,
    COLUMNS: gl.constexpr,
    BACKWARD: gl.constexpr,
) -> gl.tuple:
    """`sums` are by row and piece."""
    ROWS: gl.constexpr = strip.length // 2
    PIECES: gl.constexpr = len(widths)
    BATCH: gl.constexpr = _batch(ROWS, COLUMNS, pixels.shape[len(pixels.shape) - 1])
    for first in gl.static_range(0, source_count(strip, HALF), BATCH):
        boxes, running = _take_boxes(pixels, stage, strip, widths, HALF, first, BATCH), ()
        for row in gl.static_range(HALF * ROWS, (HALF + 1) * ROWS):
            for j in gl.static_range(PIECES):
                total = sums[row % ROWS * PIECES + j]
                for i in gl.static_range(len(boxes) // PIECES):
                    for tap in gl.static_range(strip.taps):
                        if meets(strip, row, tap) and source_index(strip, row, tap) == source_row(
                            strip, first + i, HALF
                        ):
                            right = as_matrix(weights[j].index(stage * strip.taps + tap))
                            if not BACKWARD:
                                right = right.permute((1, 0))
                            total = hopper.warpgroup_mma(boxes[i * PIECES + j], right, total, is_async=True)
                running += (total,)
        # The products read their boxes' registers until they end.
        sums = hopper.warpgroup_mma_wait(0, deps=running + boxes)[: ROWS * PIECES]
    return sums
