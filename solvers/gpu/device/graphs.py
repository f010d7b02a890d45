"""Capturing work as a CUDA or HIP graph, and leaving PyTorch usable when that fails."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

import miopen_py as mi
from miopen_py.internal import tolerating


def capture(stream: Any, work: Callable[[], Any], pool: Any = None) -> Any:
    """The graph of what `work` launches. Its temporaries come from `pool`, or from a pool of its own."""
    graph, pool = torch.cuda.CUDAGraph(), pool or torch.cuda.graph_pool_handle()
    # `torch.cuda.graph` would also synchronise and empty the allocator's cache.
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        try:
            graph.capture_begin(pool, capture_error_mode="thread_local")
            work()
            graph.capture_end()
        except BaseException:
            with tolerating(RuntimeError):  # the first error names the cause
                if not _discard(graph):
                    _recover(pool)
            raise
    return graph


def _discard(graph: Any) -> bool:
    """Ends a capture. False if the driver had already broken it off, as it does when a call synchronises."""
    with tolerating(RuntimeError):
        torch.zeros(1, device="cuda")  # PyTorch warns of an empty graph
    with tolerating(RuntimeError):
        graph.capture_end()
        return True
    return False


def _recover(pool: Any) -> None:
    """PyTorch's allocator and generator take a broken capture to be still under way."""
    with tolerating(RuntimeError):  # a PyTorch that has done this itself
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
    spare = torch.cuda.CUDAGraph()  # random numbers are refused until another capture ends well
    spare.capture_begin(capture_error_mode="thread_local")
    _discard(spare)


def record(device: torch.device, steps: Sequence[mi.Step]) -> Callable[[], None]:
    graph = capture(torch.cuda.Stream(device), lambda: [step.run() for step in steps])

    def replay(keeps_operands_alive: object = steps) -> None:
        graph.replay()

    return replay
