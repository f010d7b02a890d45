"""Embedding plug-ins written in NumPy. Also loaded as a plug-in file."""

import miopen_py as mi


class EmbeddingByReference(mi.Solver):
    """Checks that each call arrives as promised."""

    problem_type = mi.EmbeddingProblem

    def IsApplicable(self, ctx, problem):
        return True

    def GetWti(self, ctx, problem):
        return 50.0

    def GetWorkspaceSize(self, ctx, problem, config):
        return 8 * problem.index_count

    def GetSolution(self, ctx, problem, config):
        def run(weights, indices, offsets, out, workspace, state=(), **keywords):
            assert (workspace.size, offsets.dtype) == (8 * len(indices), "int64")
            arrays = {f"weights[{number}]": table for number, table in enumerate(weights)}
            arrays |= {f"state[{number}]": table for number, table in enumerate(state)}
            results = problem.reference({**arrays, "indices": indices, "offsets": offsets, **keywords})
            for name, values in results.items():
                arrays.get(name, out)[...] = values

        return run


class Idle(EmbeddingByReference):
    """Very fast, since it updates nothing."""

    def GetWti(self, ctx, problem):
        return mi.WTI_UNKNOWN

    def GetSolution(self, ctx, problem, config):
        return lambda *operands, **keywords: None
