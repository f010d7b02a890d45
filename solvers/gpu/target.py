"""The `gpu` target: which card, its figures, and its runtime."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
import triton

import miopen_py as mi
from miopen_py.internal import cached
from solvers.gpu import vetting
from solvers.gpu.conv.planning.estimate import ideal_seconds
from solvers.gpu.device.cache import KernelCache
from solvers.gpu.device.card import CardRuntime
from solvers.gpu.device.compiler import source_digest
from solvers.gpu.device.hardware import H100, Hardware
from solvers.gpu.device.interpreter import InterpreterRuntime
from solvers.gpu.device.tensors import TensorRuntime
from solvers.gpu.device.verdicts import Verdicts, is_proven


class GpuTarget(mi.Target):
    family = "gpu"

    def __init__(
        self,
        hardware: Hardware,
        runtime: TensorRuntime,
        identity: mi.Identity,
        device: str = "gpu",
        peers: Sequence[str] = (),
        verdicts: Verdicts | None = None,
    ) -> None:
        """With `verdicts`, no kernel serves before one of its results has been checked."""
        self.hardware = hardware
        self._runtime = runtime
        self._identity = identity
        self._device = device
        self._peers = peers
        self._verdicts = verdicts

    @property
    def identity(self) -> mi.Identity:
        return self._identity

    @property
    def device(self) -> str:
        return self._device

    @property
    def peers(self) -> Sequence[str]:
        return self._peers

    @property
    def runtime(self) -> TensorRuntime:
        return self._runtime

    @cached
    def versions(self) -> Mapping[str, str]:
        return {
            "torch": str(torch.__version__),  # and with it the vendor's libraries
            "triton": triton.__version__,
            "kernels": "".join(map(source_digest, ("conv/**", "embedding/**", "ops/**"))),
        }

    def ideal_ms(self, problem: mi.Problem) -> float:
        return ideal_seconds(problem, self.hardware) * 1e3

    def _vet(self, ctx: mi.Context, problem: mi.Problem, option: Any, kernels: Sequence[Any]) -> bool:
        return self._verdicts is None or vetting.vet(ctx, problem, option, kernels, self._verdicts)


def open_gpu(request: mi.TargetRequest) -> GpuTarget:
    number = request.name.partition(":")[2]
    if triton.knobs.runtime.interpret:
        return GpuTarget(H100, InterpreterRuntime(), mi.Identity(name="gpu:Triton interpreter"))
    if not torch.cuda.is_available():
        built_for_gpus = torch.version.cuda or torch.version.hip
        cause = "PyTorch finds none" if built_for_gpus else "this build of PyTorch is for CPUs only"
        raise mi.Error(f"the gpu target needs a card, but {cause}")
    index = int(number) if number else torch.cuda.current_device()
    if index >= torch.cuda.device_count():
        raise mi.BadSetting(f"there is no card {index}: the last is gpu:{torch.cuda.device_count() - 1}")
    hardware = _hardware(index)
    cache = KernelCache(request.cache_dir / "gpu", [bundle / "gpu" for bundle in request.bundled_caches])
    identity = mi.Identity(
        name=f"gpu:{hardware.model}:{hardware.multiprocessors}",
        architecture=f"gpu:{hardware.architecture}",
        model=hardware.model,
        units=hardware.multiprocessors,
    )
    cards = () if number else range(torch.cuda.device_count())
    alike = [f"gpu:{card}" for card in cards if attrs.astuple(_hardware(card)) == attrs.astuple(hardware)]
    device = f"gpu:{torch.cuda.get_device_properties(index).uuid}"
    runtime = CardRuntime(index, hardware, cache, request.threads)
    verdicts = None if is_proven(hardware) else Verdicts(cache.directory, hardware)
    return GpuTarget(hardware, runtime, identity, device, alike if len(alike) > 1 else (), verdicts)


def _hardware(index: int) -> Hardware:
    return Hardware.of(torch.cuda.get_device_properties(index), is_amd=torch.version.hip is not None)
