"""One way to run a convolution as a GEMM: what the matrix solvers' configs hold."""

from typing import NamedTuple

from solvers.gpu.conv.planning.views import Sides


class Tile(NamedTuple):
    """The compiled part. M by N is pixels by channels; for backward weights, filters by channels."""

    loads: str  # "gather": an address per tile row; "box": the copy engine
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int  # of the software pipeline
    scheduler: str = "intrawave"  # "interwave" caps the registers, so that two programs take turns
    strip: int = 0  # result rows unrolled together with the filter's rows
    persistent: int = 0  # programs per multiprocessor that loop over the tiles


class Instance(NamedTuple):
    tile: Tile
    box: Sides = ()  # pixels along each axis; images fill the rest of the box
    split: int = 1
    staging: str = "none"  # what may be copied to channels last: "none", "inputs" or "all"
    precision: str = "ieee"
