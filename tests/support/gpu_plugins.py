"""Plug-ins that misbehave on a card. Each claims to be the fastest, so tuning tries it first."""

import torch
import triton
import triton.language as tl

import miopen_py as mi

MORE_THAN_ANY_CARD = 1 << 44


class Boastful(mi.Solver):
    target = "gpu"

    def IsApplicable(self, ctx, problem):
        return True

    def GetWti(self, ctx, problem):
        return 9.0


class HugeWorkspace(Boastful):
    def GetWorkspaceSize(self, ctx, problem, config):
        return MORE_THAN_ANY_CARD

    def GetSolution(self, ctx, problem, config):
        return lambda x, w, out, workspace: None


class HugeTemporary(Boastful):
    def GetSolution(self, ctx, problem, config):
        return lambda x, w, out, workspace: torch.empty(MORE_THAN_ANY_CARD, device=x.device)


@triton.jit
def read_far_away(x, out, distance):
    tl.store(out, tl.load(x + distance))


class OutOfBounds(Boastful):
    def GetSolution(self, ctx, problem, config):
        return lambda x, w, out, workspace: read_far_away[(1,)](x, out, MORE_THAN_ANY_CARD)
