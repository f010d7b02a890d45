"""A staged convolution's launches, in order."""

import miopen_py as mi
from solvers.gpu.conv.planning.copy_launches import copy_launch
from solvers.gpu.conv.planning.staging import Staging
from solvers.gpu.device.launch import Launch
from solvers.gpu.device.program import Program


def assemble(staging: Staging, main: list[Launch], fusion: mi.Fusion | None) -> Program:
    """Puts the staging copies around the launches that do the arithmetic."""
    before = [copy_launch(copy, None) for copy in staging.input_copies]
    after = [copy_launch(staging.output_copy, fusion)] if staging.output_copy else []
    return Program(
        launches=(*before, *main, *after),
        pack_filters=(copy_launch(staging.filter_copy, None),) if staging.filter_copy else (),
        filters_offset=staging.scratch_bytes,
        filters_bytes=staging.filter_bytes,
    )
