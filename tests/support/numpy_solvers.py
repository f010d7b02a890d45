"""Convolution plug-ins written in NumPy, as a user's would be. Also loaded as a plug-in file."""

import miopen_py as mi


class ByReference(mi.Solver):
    """Takes every convolution, and checks that it arrives canonical and contiguous."""

    problem_type = (mi.ConvProblem, mi.FusedConvProblem)

    def IsApplicable(self, ctx, problem):
        print("chatter from a plug-in")
        return True

    def GetWti(self, ctx, problem):
        return 50.0

    def GetWorkspaceSize(self, ctx, problem, config):
        return 100

    def GetSolution(self, ctx, problem, config):
        assert (problem.transposed, problem.rank > 1, problem.n > 0) == (False, True, True)

        def run(first, second, out, workspace, **keywords):
            assert (workspace.size, workspace.ctypes.data % 64) == (100, 0)
            for operand, array in zip(problem.operands[:3], (first, second, out), strict=True):
                assert (array.shape, array.flags.c_contiguous, array.flags.aligned) == (
                    operand.shape,
                    True,
                    True,
                )
            names = [operand.name for operand in problem.operands]
            out[...] = problem.reference({names[0]: first, names[1]: second, **keywords})["out"]

        return run


class Forgetful(ByReference):
    """Leaves the last output unwritten."""

    def GetWti(self, ctx, problem):
        return mi.WTI_UNKNOWN

    def GetSolution(self, ctx, problem, config):
        right = super().GetSolution(ctx, problem, config)

        def run(first, second, out, workspace, **keywords):
            last = out.flat[-1]
            right(first, second, out, workspace, **keywords)
            out.flat[-1] = last

        return run
