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
            graph.capture_end()
        except BaseException:
            with suppress(RuntimeError):  # the step's own error names the cause
                graph.capture_end()
            with suppress(RuntimeError):
                _release_random_generator()
            raise

    def replay(keeps_operands_alive: object = steps) -> None:
        graph.replay()

    return replay


def _release_random_generator() -> None:
    """After a failed capture PyTorch refuses to draw random numbers, until another capture ends well."""
    graph, counter = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode="thread_local")
        counter.add_(1)  # an empty graph gets a warning
        graph.capture_end()
