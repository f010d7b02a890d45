"""Wrappers that transpose channels-last tensors for a Winograd kernel. None is dynamic."""

from __future__ import annotations

from solvers.rocm import winograd, winograd_matrix
from solvers.rocm.base import MiopenSolver, variant
from solvers.rocm.case import Case
from solvers.rocm.needs import Need

_OTHER_LAYOUT = Need("a layout other than NCHW", lambda case: not case.default_layout)


class Transposing(MiopenSolver):
    algorithm = "Winograd"
    dynamic = False
    since = (7, 13)
    inner: MiopenSolver

    def workspace(self, case: Case) -> int:
        return self.inner.workspace(case) + sum(tensor.nbytes for tensor in case.tensors)


def _wrapper(id: int, name: str, inner: type[MiopenSolver], **members: object) -> type[MiopenSolver]:
    accepted = Need(
        f"a problem that {inner.name} takes in NCHW",
        lambda case: inner.refusal(case.in_default_layout) is None,
    )
    inherited = {member: getattr(inner, member) for member in ("caveat", "switch", "switch_since")}
    conditions = (_OTHER_LAYOUT, accepted)
    return variant(
        Transposing, f"Transposed{name}", id=id, inner=inner(), needs=conditions, **inherited, **members
    )


SOLVERS = (
    _wrapper(186, "ConvBinWinograd3x3U", winograd.ConvBinWinograd3x3U),
    _wrapper(187, "ConvBinWinogradRxS", winograd.ConvBinWinogradRxS),
    _wrapper(188, "ConvBinWinogradRxSf2x3g1", winograd.ConvBinWinogradRxSf2x3g1),
    _wrapper(189, "ConvWinoFuryRxS<2-3>", winograd_matrix.Fury),
    _wrapper(190, "ConvWinoRageRxS<2-3>", winograd_matrix.Rage, since=(10, 1)),
    _wrapper(209, "ConvBinWinoRxS<2-3>", winograd.ConvBinWinogradRxSf2x3),
    _wrapper(210, "ConvBinWinoRxS<3-2>", winograd.ConvBinWinogradRxSf3x2),
)
