"""Which operands of a matrix kernel go through the workspace."""

from functools import lru_cache
from typing import NamedTuple

import miopen_py as mi
from solvers.gpu.planning.staging import Staging
from solvers.gpu.planning.views import ROLES, Conv


class Route(NamedTuple):
    loads: str
    staging: str
    fold_rows: bool = False
    merged_groups: int = 1


@lru_cache(maxsize=256)
def stage(problem: mi.ConvProblem, route: Route, partial_sums: int = 0) -> Staging:
    staging = Staging(_views(problem), partial_sums)
    if route.fold_rows:
        staging.fold_rows()
    staging.merge_groups(route.merged_groups)
    roles = ROLES[problem.direction]
    for role in {"none": (), "inputs": roles[:2], "all": roles}[route.staging]:
        if _gains_from_staging(staging.conv, role, route):
            staging.make_channels_last(role)
    staging.finish()
    # Gathered forward tiles gain nothing by it, and each rank is another kernel to compile.
    if route.loads == "box" or problem.direction == "wrw":
        staging.conv = staging.conv.flattened()
    return staging


@lru_cache(maxsize=16)
def _views(problem: mi.ConvProblem) -> Conv:
    return Conv.of(problem).subsampled()


def _gains_from_staging(conv: Conv, role: str, route: Route) -> bool:
    view = getattr(conv, role)
    if view.channels_last:
        return conv.groups == 1 and view.channel_vector() < view.full_vector
    # The matrix units take channels-first tiles only of 16-bit types.
    if route.staging == "all" or role == "w" or mi.ITEM_SIZES[view.dtype] != 2:
        return True
    in_order = conv.is_pointwise or (role, conv.direction) == ("y", "wrw")
    return not in_order or view.pixel_vector() == 1
