"""Loaded kernels, and the per-call path that puts a call's addresses among their arguments."""

import ctypes
import threading
from collections.abc import Sequence
from typing import Any

from solvers.gpu.device import cuda_driver
from solvers.gpu.device.launch import (
    BoundLaunch,
    Descriptor,
    Fixed,
    Integer,
    Launch,
    Pointer,
    Scalar,
    Slots,
    is_constant,
    leaves,
    locate,
    map_leaves,
)

_SCRATCH_POINTERS = 2  # Triton appends these to every kernel's parameters; ours leave them unused
_SCALAR_TYPES = {"fp32": ctypes.c_float, "int32": ctypes.c_int32, "int64": ctypes.c_int64}


class Parameters:
    """A launch's arguments as the C values that the kernel takes, in order."""

    def __init__(self, launch: Launch, metadata: Any, slots: Slots) -> None:
        self.values: list[Any] = []
        self.pointers: list[tuple[ctypes.c_void_p, int, int]] = []
        self.tensor_maps: list[tuple[Any, ctypes.c_void_p, int, int]] = []
        self.scalars: list[tuple[int, Any]] = []
        for _, leaf in leaves(tuple(launch.ordered_arguments())):
            if not is_constant(leaf):
                self.values += self._convert(leaf, metadata, slots)
        self.values += [ctypes.c_void_p() for _ in range(_SCRATCH_POINTERS)]

    def _convert(self, leaf: Any, metadata: Any, slots: Slots) -> list[Any]:
        if isinstance(leaf, Pointer):
            self.pointers.append((address := ctypes.c_void_p(), *leaf.locate(slots)))
            return [address]
        if isinstance(leaf, Descriptor):
            chosen = metadata.tensordesc_meta[len(self.tensor_maps)]
            words = cuda_driver.tensor_map(leaf, chosen["block_size"], chosen["swizzle"])
            self.tensor_maps.append((words, ctypes.c_void_p(), *leaf.pointer.locate(slots)))
            return [words, *map(ctypes.c_int32, leaf.shape), *map(ctypes.c_int64, leaf.strides)]
        if isinstance(leaf, Scalar):
            self.scalars.append((locate(leaf.slot, slots)[0], number := _SCALAR_TYPES[leaf.dtype]()))
            return [number]
        if isinstance(leaf, Integer):
            return [(ctypes.c_int64 if leaf.wide else ctypes.c_int32)(leaf.value)]
        return [(ctypes.c_float if isinstance(leaf, float) else ctypes.c_int32)(leaf)]


class CudaKernel:
    """Launched through the driver: Triton's launcher takes several times as long, and a C compiler."""

    def __init__(self, binary: Any) -> None:
        self.metadata = binary.metadata
        self._function = cuda_driver.load_function(binary.kernel, binary.name, binary.metadata.shared)

    def bind(self, launch: Launch, slots: Slots) -> BoundLaunch:
        metadata, function = self.metadata, self._function
        parameters = Parameters(launch, metadata, slots)
        table = (ctypes.c_void_p * len(parameters.values))(*map(ctypes.addressof, parameters.values))
        config = cuda_driver.launch_config(
            launch.programs, 32 * launch.warps, metadata.shared, metadata.launch_pdl
        )
        config_pointer = ctypes.byref(config)
        launch_kernel = cuda_driver.library().cuLaunchKernelEx
        replace_address = cuda_driver.library().cuTensorMapReplaceAddress if parameters.tensor_maps else None
        lock = threading.Lock()  # the driver has copied the parameters when the launch returns

        def call(values: Sequence[Any], stream: int) -> None:
            with lock:
                for pointer, place, offset in parameters.pointers:
                    pointer.value = values[place].data_ptr() + offset
                for words, base, place, offset in parameters.tensor_maps:
                    if (address := values[place].data_ptr() + offset) != base.value:
                        base.value = address
                        cuda_driver.check(replace_address(words, base))  # type: ignore[misc]
                for place, number in parameters.scalars:
                    number.value = values[place]
                config.stream = stream
                if status := launch_kernel(config_pointer, function, table, None):
                    cuda_driver.check(status)

        return call


class PortableKernel:
    """Launched by Triton, on cards that are not NVIDIA's. These have no copy engine."""

    def __init__(self, binary: Any) -> None:
        self.metadata = binary.metadata
        self._binary = binary

    def bind(self, launch: Launch, slots: Slots) -> BoundLaunch:
        runner = self._binary[launch.programs, 1, 1]
        template = map_leaves(_plain_value, tuple(launch.ordered_arguments()))

        def call(values: Sequence[Any], stream: int) -> None:
            def resolve(leaf: Any) -> Any:
                if isinstance(leaf, Pointer):
                    place, offset = leaf.locate(slots)
                    return values[place].data_ptr() + offset
                return values[locate(leaf.slot, slots)[0]] if isinstance(leaf, Scalar) else leaf

            runner(*map_leaves(resolve, template), False, stream=stream)

        return call


def _plain_value(leaf: Any) -> Any:
    return leaf.value if isinstance(leaf, Integer | Fixed) else leaf
