"""Each card's own picks, planned with its own figures and compiled for it, with no card present."""

import pytest

import gpu_cases
import gpu_operation_cases
import miopen_py as mi
from gpu_cards import CARDS
from solvers.gpu import SOLVERS
from solvers.gpu.device.bounds import check_launch
from solvers.gpu.device.compiler import Build

BY_NAME = {solver.name: solver() for solver in SOLVERS}
_BODY = mi.ConvProblem(n=32, c=256, k=256, size=(28, 28), filter=3, pad=1, dtype="fp16", layout="NHWC")
_STEM = _BODY.replace(c=3, k=64, size=(224, 224), filter=7, stride=2, pad=3)
LAYERS = [
    _BODY.fuse(bias=True, residual=True, activation="relu"),
    _BODY.replace(direction="bwd", stride=2, dtype="bf16"),
    _BODY.replace(direction="wrw"),
    _BODY.replace(filter=1, pad=0, dtype="fp32", layout="NCHW"),
    _BODY.replace(filter=1, pad=0, dtype="int8"),
    _BODY.replace(groups=256, dtype="bf16"),
    _STEM.replace(direction="wrw"),
]
_TABLES = mi.EmbeddingProblem(tables=[(100_000, 128)] * 4, batch=512)
# Each card compiles a share of these, which depend on little but the vendor.
_OTHERS = [*gpu_operation_cases.ALIGNED, _TABLES, _TABLES.replace(direction="bwd")]


def picked_launches(card, problem):
    handle = gpu_cases.imaginary(card, exclude=["vendor"])
    solution = mi.find_convolution(problem, handle)
    program = BY_NAME[solution.solver].program(handle.engine.context, problem.canonical(), solution.config)
    return program.launches("int64") if isinstance(problem, mi.EmbeddingProblem) else program.all_launches


def assert_loadable(launches, card):
    for kernel in {launch.kernel for launch in launches}:
        binary = Build(kernel, card).compile()
        assert binary.kernel.startswith(b"\x7fELF")
        assert binary.metadata.shared <= card.shared_memory, kernel.function.__name__
        assert not getattr(binary.metadata, "global_scratch_size", 0)  # we pass none


@pytest.mark.parametrize("problem", LAYERS, ids=lambda problem: problem.label())
@pytest.mark.parametrize("architecture", CARDS)
def test_the_pick_for_a_layer_fits_its_card(architecture, problem):
    assert_loadable(picked_launches(CARDS[architecture], problem), CARDS[architecture])


@pytest.mark.parametrize("architecture", CARDS)
def test_the_other_kernels_compile(architecture):
    card, turn = CARDS[architecture], list(CARDS).index(architecture) % 4
    launches = [launch for problem in _OTHERS[turn::4] for launch in picked_launches(card, problem)]
    assert_loadable([*launches, check_launch(4, 512, "int64")], card)


@pytest.mark.parametrize("architecture", [name for name, card in CARDS.items() if card.uses_matrix_units])
def test_the_kernels_of_several_layers_compile(architecture):
    cases, card = gpu_operation_cases, CARDS[architecture]
    problem = (cases.PROJECTIONS[0], cases.PAIRS[0], cases.BOTTLENECKS[0])[
        list(CARDS).index(architecture) % 3
    ]
    assert_loadable(picked_launches(card, problem), card)


@pytest.mark.parametrize(
    ("architecture", "teraflops", "gigabytes_a_second", "shared_kb"),
    [
        ("sm_75", 65, 320, 64),
        ("sm_80", 312, 2039, 163),
        ("sm_89", 165, 1008, 99),
        ("sm_120", 210, 1792, 99),
        ("gfx942", 1307, 5300, 64),
        ("gfx950", 2517, 8000, 160),
        ("gfx1100", 123, 960, 64),
        ("gfx1201", 195, 640, 64),
    ],
)
def test_a_card_has_the_figures_of_its_data_sheet(architecture, teraflops, gigabytes_a_second, shared_kb):
    card = CARDS[architecture]
    figures = (card.matrix_flops / 1e12, card.bandwidth / 1e9, card.shared_memory / 1024)
    assert figures == pytest.approx((teraflops, gigabytes_a_second, shared_kb), rel=0.01)
