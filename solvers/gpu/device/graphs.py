"""Records a command buffer's segment as a CUDA or HIP graph."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import torch

import miopen_py as mi


def record(device: torch.device, steps: Sequence[mi.Step]) -> Callable[[], None]:
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    # `torch.cuda.graph` would also synchronise and empty the allocator's cache.
    with torch.cuda.device(device), torch.cuda.stream(side):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            for step in steps:
                step.run()
        except BaseException:
            with suppress(RuntimeError):  # the step's own error names the cause
                graph.capture_end()
            raise
        graph.capture_end()

    def replay(keeps_operands_alive: object = steps) -> None:
        graph.replay()

    return replay
