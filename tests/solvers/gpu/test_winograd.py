"""GpuWinograd without a card: its plans, and its kernels in the interpreter."""

import math
import random

import pytest

import gpu_cases
import gpu_winograd
import miopen_py as mi
from gpu_cards import CARDS
from gpu_cases import context, imaginary
from gpu_winograd import layer
from solvers.gpu.conv.winograd.bands import Geometry

SOLVER = gpu_cases.BY_NAME["GpuWinograd"]
VIDEO = layer(n=1, c=256, k=256, size=(17, 256, 256))
DIRECTIONS = ["fwd", "bwd", "wrw"]


@pytest.mark.parametrize(
    ("shape", "direction"),
    [
        ("two axes, channels first", "fwd"),
        ("rows, odd channels", "wrw"),
        ("columns, dilated", "bwd"),
        ("volume, last axis", "bwd"),
        ("volume, middle axis", "fwd"),
    ],
)
def test_the_transforms_alone_give_the_result(interpreter, shape, direction):
    assert interpreter.submit(gpu_winograd.shape_outcome, shape, direction).result() == (True, False)


@pytest.mark.parametrize(
    ("data", "direction"),
    [("images far apart", "bwd"), ("large mean", "fwd"), ("large mean, centred gradient", "wrw")],
)
def test_only_hard_data_go_to_the_direct_kernel(interpreter, data, direction):
    outcome = interpreter.submit(gpu_winograd.data_outcome, data, direction).result()
    assert outcome == (True, direction in gpu_winograd.DATA[data][1])


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_it_is_picked_where_it_saves_time(direction):
    wide = VIDEO.replace(direction=direction)
    solutions = [mi.find_convolution(problem, imaginary()) for problem in (wide, wide.replace(c=32, k=32))]
    assert [solution.solver == "GpuWinograd" for solution in solutions] == [True, False]
    assert (solutions[0].traits.accuracy, solutions[0].traits.deterministic) == ("standard", True)


def test_fp32_is_left_to_tuning():
    solvers = [solution.solver for solution in mi.get_solutions(VIDEO.replace(dtype="fp32"), imaginary())]
    assert "GpuWinograd" in solvers[1:]


def test_strict_accuracy_and_cards_without_boxes_get_direct_sums():
    for handle in (imaginary(accuracy="strict"), imaginary(CARDS["sm_80"])):
        assert "GpuWinograd" not in [solution.solver for solution in mi.get_solutions(VIDEO, handle)]


def test_fp16_gets_only_the_tiles_that_meet_its_bound():
    offered = gpu_cases.options(imaginary(), "GpuWinograd", VIDEO.replace(dtype="fp16"))
    assert {tuple(sorted(option.config["outputs"].split("x"))) for option in offered} == {("1", "1", "4")}


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("limit", [None, 5 * 10**8])
@pytest.mark.parametrize(
    "fields",
    [
        {"size": (129, 720, 1280)},
        {"n": 4096, "size": (56, 56)},
        {"size": (1, 10**8), "filter": (1, 3), "pad": (0, 1)},
        {"size": (3, 10**7), "filter": (3, 5), "pad": 0},
    ],
    ids=str,
)
def test_the_workspace_is_bounded_on_any_input(fields, limit, direction):
    problem = layer(**{"n": 1, "c": 128, "k": 128} | fields, direction=direction)
    solution = mi.find_convolution(problem, imaginary(workspace_limit=limit), solver="GpuWinograd")
    assert solution.workspace < (limit or 10**9)


def test_bands_cover_every_tile_once_and_none_outgrows_its_place():
    rng = random.Random(0)
    for _ in range(200):
        problem = layer(
            n=rng.randint(1, 5),
            size=(rng.randint(5, 30), rng.randint(7, 30)),
            filter=(3, rng.randint(1, 4)),
            dilation=(1, rng.randint(1, 2)),
            pad=rng.randint(0, 9),
            pad_end=rng.randint(0, 9),
            direction=rng.choice(DIRECTIONS),
        )
        geometry, cuts = Geometry(problem, (4, 1)), tuple(rng.randint(1, 6) for _ in range(3))
        bands, room = list(geometry.bands(cuts)), geometry.band_bytes(geometry.largest_band(cuts))
        assert sum(math.prod(span.tiles for span in band) for band in bands) == math.prod(geometry.counts)
        for band in bands:
            assert all(used <= kept for used, kept in zip(geometry.band_bytes(band), room, strict=True))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"outputs": "4x4x4"}, "do not suit"),
        ({"outputs": 4}, "must be like"),
        ({"bands": "1x0x1x1"}, "must be like"),
        ({"bands": "1x1"}, "one for each axis"),
        ({"bands": "1x1x1x1"}, "under 1 GB"),
        ({"box": "1x2"}, "fill the tile"),
        ({"split": 2}, "between 1 and 1"),
        ({"precision": "tf32"}, "precision"),
        ({"stages": 9}, "tile instances"),
    ],
)
def test_a_bad_config(change, reason):
    handle = imaginary()
    config = dict(mi.find_convolution(VIDEO, handle).config) | change
    assert reason in SOLVER.IsValidConfig(context(handle), VIDEO, config).reason
