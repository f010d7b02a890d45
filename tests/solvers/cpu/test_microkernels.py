"""Every entry of the microkernel table: on this processor where it can run, and otherwise emulated."""

import functools
import re

import attrs
import numpy as np
import pytest

import miopen_py as mi
from emulated_instructions import EmulatingBuilder
from solvers import cpu
from solvers.cpu.conv import costs
from solvers.cpu.jit import compiler, extensions
from solvers.cpu.jit.isa import AVX2, AVX512, NEON, host_isa
from solvers.cpu.micro import table

ISAS = {isa.name: isa for isa in (AVX2, AVX512, NEON)}
INSTRUCTIONS = {
    "amx_bf16": "tdpbf16ps",
    "amx_int8": "tdpbssd",
    "avx512_bf16": "vdpbf16ps",
    "avx512_vnni": "vpdpbusd",
    "avx512_vnni_pairs": "vpdpwssd",
    "avx_vnni": r"\{vex\}\s+vpdpbusd",
    "avx_vnni_pairs": r"\{vex\}\s+vpdpwssd",
    "neon_dot": "sdot",
    "neon_bf16": "bfdot",
}
CUT_INTO_PIECES = [
    {"n": 3, "c": 1300, "k": 70, "size": (5, 7), "filter": 1},
    {"n": 2, "c": 150, "k": 330, "size": (9, 8), "filter": 3, "pad": 1},
    {"n": 3, "c": 3, "k": 40, "size": (40, 45), "filter": 7, "pad": 3, "stride": 2},
    {"n": 2, "c": 128, "k": 24, "size": (13, 13), "filter": 3, "pad": 8, "dilation": 8},
]
each_entry = pytest.mark.parametrize("entry", table.EXTENDED, ids=repr)


@pytest.fixture
def bench_with(make_bench, monkeypatch):
    """A bench that offers just this entry."""

    def make(entry):
        host, isa = host_isa(), ISAS[entry.isa]
        is_native = host.architecture == isa.architecture and host.lanes >= isa.lanes
        if is_native and all(map(extensions.host_has, entry.features)):
            bench = make_bench(isa=isa)
        else:
            monkeypatch.setattr(compiler, "Builder", EmulatingBuilder)
            bench = make_bench(isa=host.with_lanes(isa.lanes))
            entry = emulated(entry)
        bench.ctx.target.microkernels = lambda dtype: [entry] * (dtype == entry.dtype)
        return bench, entry

    return make


@functools.cache
def emulated(entry):
    """Under a name of its own, which keeps its kernels apart in the cache."""
    return attrs.evolve(entry, name=f"{entry.name}_emulated")


def check(bench, entry, problem):
    """Returns how many configs name the entry. Results in bf16 must be rounded once, from fp32 sums."""
    problem, checked = problem.canonical(), 0
    inputs = problem.sample(np.random.default_rng(0))
    expected = problem.reference(inputs)["out"]
    for solver, default in bench.candidates(problem, configs=2):
        config = {**default, "microkernel": entry.name}
        if solver.IsValidConfig(bench.ctx, problem, config):
            result = bench.run(solver, config, problem, inputs, bound=checked % 2).astype(np.float64)
            allowed = (entry.dtype == "bf16") * (np.abs(expected) / 256 + 1e-5 * np.abs(expected).max())
            assert (np.abs(result - expected) <= allowed).all(), f"{solver.name} {config} on {problem!r}"
            checked += 1
    return checked


@each_entry
def test_results(bench_with, random_problems, entry):
    bench, entry = bench_with(entry)
    for direction in ("fwd",) if entry.dtype == "int8" else ("fwd", "bwd", "wrw"):
        fields = {"dtype": entry.dtype, "direction": direction}
        problems = random_problems(41, 14, **fields) + random_problems(42, 5, uneven=True, **fields)
        problems += random_problems(43, 8, filter=1, pad=0, stride=1, **fields)
        problems += [
            mi.ConvProblem(**shape, layout=layout, **fields)
            for shape in CUT_INTO_PIECES
            for layout in ("NCHW", "NHWC")
        ]
        assert sum(bool(check(bench, entry, problem)) for problem in problems) > 20


@pytest.mark.parametrize("dtype", ["bf16", "int8"])
def test_the_entries_of_this_processor(bench, dtype):
    """Short enough for qemu, where the instructions are Arm's own."""
    entries = bench.ctx.target.microkernels(dtype)
    if not entries:
        pytest.skip(f"this processor adds no microkernel for {dtype}")
    problem = mi.ConvProblem(n=3, c=37, k=45, size=(6, 7), filter=3, pad=1, dtype=dtype, layout="NHWC")
    for entry in entries:
        for direction in ("fwd",) if dtype == "int8" else ("fwd", "bwd", "wrw"):
            assert check(bench, entry, problem.replace(direction=direction))


@pytest.mark.parametrize("entry", [each for each in table.EXTENDED if each.dtype == "bf16"], ids=repr)
def test_fused_results(bench_with, entry):
    bench, entry = bench_with(entry)
    for shape in (*CUT_INTO_PIECES, {"n": 2, "c": 40, "k": 37, "size": (7, 9), "filter": 1}):
        for layout in ("NCHW", "NHWC"):
            problem = mi.ConvProblem(**shape, dtype="bf16", layout=layout)
            assert check(bench, entry, problem.fuse(bias=True, residual=True, activation="relu"))


@pytest.mark.parametrize("entry", [each for each in table.EXTENDED if each.dtype == "int8"], ids=repr)
@pytest.mark.parametrize(("x", "w"), [(-128, -128), (127, -128), (-128, 127)])
def test_int8_at_the_ends_of_its_range(bench_with, entry, x, w):
    bench, entry = bench_with(entry)
    problem = mi.ConvProblem(n=1, c=14_000, k=17, size=(3, 4), filter=3, dtype="int8", layout="NHWC")
    inputs = {"x": np.full(problem.x_shape, x, np.int8), "w": np.full(problem.w_shape, w, np.int8)}
    result = bench.run(cpu.CpuDirect(), {"shared": "none", "microkernel": entry.name}, problem, inputs)
    assert (result == 14_000 * 9 * x * w).all()


@each_entry
def test_it_compiles_to_its_instruction_and_keeps_its_sums_in_registers(entry):
    isa = ISAS[entry.isa]
    tile = entry.tile_for(isa, 4 * isa.lanes)
    code = compiler.assembly(
        entry.routine(tile, stored="bf16" if entry.dtype == "bf16" else None).kernel, isa
    )
    blocks = re.split(r"^\.?LBB\w+:", code, flags=re.MULTILINE)
    count, hottest = max((len(re.findall(INSTRUCTIONS[entry.name], block)), block) for block in blocks)
    assert count >= (1 if entry.has_tile_registers else 4 * tile.rows * tile.vectors)
    assert not re.search(r"mm\d+, \S*\(%r[sb]p\)|\bstr\s+q\d+, \[sp|\t(callq?|bl)\t", hottest)


def picked(problem, **environ):
    return mi.find_convolution(problem, mi.Handle(db=":memory:", threads=2, environ=environ)).config.get(
        "microkernel"
    )


@pytest.mark.skipif(host_isa() != AVX512, reason="the entries that it chooses among extend AVX-512")
def test_the_next_best_runs_where_one_is_refused_or_switched_off(monkeypatch):
    problem = mi.ConvProblem(n=8, c=256, k=256, size=(14, 14), filter=1, dtype="int8", layout="NHWC")
    monkeypatch.setattr(table, "host_has", lambda feature: True)
    assert picked(problem) == "amx_int8"
    assert picked(problem, MIOPEN_PY_CPU_WITHOUT="AMX") == "avx512_vnni"
    assert picked(problem, MIOPEN_PY_CPU_WITHOUT="amx, avx512_vnni") is None
    monkeypatch.setattr(table, "host_has", lambda feature: feature != "amx-tile")
    assert picked(problem) == "avx512_vnni"
    stored = {"vectors": "filters", "shared": "none", "microkernel": "amx_int8"}
    with pytest.raises(mi.Error, match="microkernel"):
        mi.find_convolution(problem, mi.Handle(db=":memory:"), solver="CpuGemm1x1", config=stored)
    with pytest.raises(mi.BadSetting, match="begins none of amx_bf16"):
        picked(problem, MIOPEN_PY_CPU_WITHOUT="sse")


@pytest.mark.skipif(host_isa() != AVX512, reason="the entries that it chooses among extend AVX-512")
@pytest.mark.parametrize("direction", ["fwd", "bwd", "wrw"])
@pytest.mark.parametrize(
    ("features", "for_1x1", "for_3x3"),
    [
        ("avx512bf16 amx-tile amx-bf16", "amx_bf16", "amx_bf16"),
        ("avx512bf16 amd", "avx512_bf16", None),
        ("avx512bf16", None, None),
    ],
)
def test_bf16_units_are_weighed_against_fp32(monkeypatch, direction, features, for_1x1, for_3x3):
    monkeypatch.setattr(table, "host_has", features.split().__contains__)
    for module in (table, costs):
        monkeypatch.setattr(module, "host_is_amd", lambda: "amd" in features.split())
    problem = mi.ConvProblem(
        n=8, c=128, k=128, size=(28, 28), filter=1, dtype="bf16", layout="NHWC", direction=direction
    )
    problem = problem.replace(n=8 + len(features))  # estimates are cached by the problem
    assert (picked(problem), picked(problem.replace(filter=3, pad=1))) == (for_1x1, for_3x3)


def test_one_whose_speed_is_unknown_is_left_to_tuning(make_bench, monkeypatch):
    monkeypatch.setattr(table, "host_has", lambda feature: True)
    problem = mi.ConvProblem(n=8, c=256, k=256, size=(14, 14), filter=1, dtype="bf16", layout="NHWC")
    default, *others = cpu.CpuGemm1x1().GetConfigs(make_bench(isa=NEON).ctx, problem)
    assert "microkernel" not in default
    assert "neon_bf16" in {config.get("microkernel") for config in others}
