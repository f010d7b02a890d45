"""Embedding tables without a card: picks, workspace, compiled code, and the kernels in the interpreter."""

import ctypes
import re

import pytest

import gpu_cases
import gpu_embedding_cases as cases
import miopen_py as mi
from embedding_cases import GOLDEN
from gpu_embedding_cases import GENERAL, NAIVE, ROWWISE
from miopen_py.testing import assert_picks
from solvers.gpu.device import binding
from solvers.gpu.device.bounds import check_launch
from solvers.gpu.device.compiler import Build
from solvers.gpu.device.hardware import H100
from solvers.gpu.embedding.solvers import SOLVERS
from solvers.gpu.embedding.workspace import capacity_for


def tables(dim=128, rows=200_000, **fields):
    return mi.EmbeddingProblem(**{"tables": [(rows, dim)] * 8, "batch": 2048, "direction": "bwd", **fields})


def launches_of(problem, hardware=H100):
    handle = gpu_cases.imaginary(hardware)
    solution = mi.find_embedding(problem, handle)
    solver = next(solver() for solver in SOLVERS if solver.name == solution.solver)
    return solver.program(gpu_cases.context(handle), problem, solution.config).launches("int64")


class TestSelection:
    @pytest.mark.parametrize("dim", [64, 128, 192, 256])
    @pytest.mark.parametrize("fields", [{}, {"batch": 1}, {"weighted": True, "weight_decay_mode": "l2"}])
    def test_the_specialised_solver_is_picked_where_it_applies(self, dim, fields):
        solution = assert_picks(tables(dim, **fields), ROWWISE, gpu_cases.imaginary(deterministic=True))
        assert mi.WTI_COMPUTED_MIN <= solution.wti < 1
        assert {"prefetch", "unroll"} <= solution.config.keys()

    @pytest.mark.parametrize(
        ("problem", "reason"),
        [
            (tables(direction="fwd"), "backward"),
            (tables(optimizer="sgd"), "row-wise Adagrad"),
            (tables(96), "not 96"),
            (tables(5000), "not 5000"),
            (tables(tables=[(9, 64), (9, 128)]), "same dim"),
        ],
    )
    def test_it_leaves_the_rest_to_the_general_one(self, problem, reason):
        handle = gpu_cases.imaginary()
        assert_picks(problem, GENERAL, handle)
        candidates = {candidate.solver: candidate for candidate in mi.explain(problem, handle).candidates}
        assert reason in candidates[ROWWISE].reason
        assert candidates[NAIVE].wti == mi.WTI_NAIVE

    def test_too_many_bags_are_refused(self):
        with pytest.raises(mi.NoSolution, match=r"2\*\*30 bags"):
            mi.find_embedding(tables(4, batch=2**27), gpu_cases.imaginary())

    def test_the_workspace_grows_with_the_indices_and_not_with_the_tables(self):
        def per_index(problem):
            return mi.find_embedding(problem, gpu_cases.imaginary()).workspace / problem.index_count

        assert 20 < per_index(tables(rows=100)) < 35
        assert 20 < per_index(tables(rows=10**8)) < 35
        assert 20 < per_index(tables(batch=65_536)) < 35
        assert per_index(tables(rows=2**40)) < 45  # its keys have 64 bits

    @pytest.mark.parametrize("count", [0, 1, 2048, 2049, 327_680, 2**20 - 1, 2**20 + 1, 2_000_000_000])
    def test_a_capacity_holds_its_count_in_32_bits(self, count):
        capacity = capacity_for(count)
        assert count <= capacity <= min(count * 1.04 + 2048, 2**31 - 2**20)
        assert capacity_for(capacity) == capacity


@pytest.mark.parametrize("hardware", [H100, gpu_cases.MI300X], ids=lambda hardware: hardware.architecture)
def test_every_kernel_compiles(hardware):
    problem = tables(192, weighted=True, weights_dtype="fp16", stochastic_rounding=True)
    launches = [
        check_launch(8, 2048, "int32"),
        *launches_of(problem, hardware),
        *launches_of(problem.replace(direction="fwd"), hardware),
    ]
    assert len({launch.function for launch in launches}) == 11
    for launch in {launch.kernel: launch for launch in launches}.values():
        binary = Build(launch.kernel, hardware).compile()
        assert binary.kernel.startswith(b"\x7fELF") and binary.metadata.shared <= hardware.shared_memory
        if hardware is H100:
            passed = binding.Parameters(launch, binary.metadata, {}).values
            assert list(map(ctypes.sizeof, passed)) == gpu_cases.parameter_sizes(binary.asm["ptx"])


def test_short_runs_move_whole_vectors_and_need_no_shared_memory():
    binary = Build(launches_of(tables())[-1].kernel, H100).compile()
    rows = re.findall(r"(?:ld|st)\.global\S*evict\S*", binary.asm["ptx"])
    assert rows and all(access.endswith(".v4.b32") for access in rows)
    assert binary.metadata.shared == 0


class TestInterpreted:
    @pytest.fixture
    def check(self, interpreter):
        return lambda *call, **fields: interpreter.submit(cases.interpreted, *call, **fields).result()

    @pytest.mark.parametrize("number", range(len(GOLDEN)))
    def test_golden(self, check, number):
        check(cases.golden, number, NAIVE if number == 3 else GENERAL)

    @pytest.mark.parametrize("seed", [0, 1, 5, 8, 10, 11])
    def test_awkward_problems(self, check, seed):
        check(cases.awkward, seed, GENERAL, batch=3)

    def test_runs_that_cross_chunks_and_tiles_of_a_sort_in_two_passes(self, check):
        lengths = [*[0] * 505, 1500, 31, 32, 480, 9, 0, *[1, 2, 3] * 7]
        check(cases.runs_of, lengths, ROWWISE, 64, pooling="mean", weight_decay_mode="decouple")

    def test_rows_wider_than_a_program(self, check):
        check(cases.runs_of, [1, 40], GENERAL, 1100, weight_decay_mode="l2")

    def test_the_range_check(self, check):
        check(cases.range_check, trials=24, longest=400)

    def test_stochastic_rounding_of_subnormals(self, check):
        check(cases.stochastic_rounding, 12, *cases.SPACINGS[1])
