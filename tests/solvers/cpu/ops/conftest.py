import numpy as np
import pytest

import miopen_py as mi


@pytest.fixture(scope="session")
def results(fenced):
    """Each applicable solver's name and result, on buffers that give away any stray read or write."""

    def run(bench, problem, inputs):
        for number, (solver, config) in enumerate(bench.candidates(problem)):
            plan = solver.GetSolution(bench.ctx, problem, config)
            at_end = (problem.traffic // 4 + number) % 3 > 0
            buffers = {o.name: fenced(o.shape, mi.numpy_dtype(o.dtype), at_end) for o in problem.operands}
            for name, values in inputs.items():
                buffers[name].array[...] = values
            nbytes = solver.GetWorkspaceSize(bench.ctx, problem, config)
            buffers["workspace"] = fenced((nbytes,), np.uint8, at_end, alignment=64)
            plan.run(*(buffer.array for buffer in buffers.values()))
            assert all(buffer.is_intact for buffer in buffers.values()), "wrote outside a buffer"
            assert all(buffers[name].array.tobytes() == values.tobytes() for name, values in inputs.items())
            yield solver.name, buffers["y"].array.astype(np.float64)

    return run
