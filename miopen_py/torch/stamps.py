"""Quick proofs that dictionaries and tensors are as they were, from the words of their C structures.

A forward pass leaves these objects outside the caches, where asking each one takes a noticeable part of a
small network's time. Stamps that differ prove nothing: the caller must then ask.
"""

from __future__ import annotations

import ctypes
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from miopen_py.torch.arrays import is_plain

_WORD = 8
# CPython before 3.13 stamps every dictionary anew at each change (PEP 509), in the word after its length.
HAS_DICTIONARY_STAMPS = sys.implementation.name == "cpython" and sys.version_info < (3, 13)
_DICTIONARY_STAMP = object.__basicsize__ + _WORD
# PyTorch's counted objects start with a table of methods and the counts.
_FIRST_FIELD = 2 * _WORD
_TENSOR_FIELDS = range(_FIRST_FIELD, 20 * _WORD, _WORD)
_MOST_INLINE_AXES = 5


class Stamps:
    """Words in stages. A stage may be read only while those before it stand, since they point to it."""

    def __init__(self, *stages: Iterable[int]) -> None:
        readers = [_word_reader(addresses) for stage in stages if (addresses := list(stage))]
        self._stages = [(read, read()) for read in readers]

    def stand(self) -> bool:
        return all(read() == words for read, words in self._stages)


def of_dictionaries(dictionaries: Iterable[dict[Any, Any]]) -> Stamps:
    """Needs `HAS_DICTIONARY_STAMPS`. The caller keeps them alive."""
    return Stamps(id(dictionary) + _DICTIONARY_STAMP for dictionary in dictionaries)


def of_tensors(tensors: Sequence[torch.Tensor]) -> Stamps | None:
    """They stand while every version, address, shape and stride does. The caller keeps the tensors alive."""
    usual = all(is_plain(tensor) and tensor.dim() <= _MOST_INLINE_AXES for tensor in tensors)
    return _of_tensors(tensors, offsets) if usual and (offsets := _offsets()) else None


class _Offsets(NamedTuple):
    """Of the pointers from a Python tensor to its C++ object, and from that to its version's counter."""

    implementation: int
    counter: int


def _of_tensors(tensors: Sequence[torch.Tensor], offsets: _Offsets) -> Stamps:
    counters = filter(None, (_word(tensor._cdata + offsets.counter) for tensor in tensors))
    storages = (tensor.untyped_storage()._cdata for tensor in tensors)
    return Stamps(
        (id(tensor) + offsets.implementation for tensor in tensors),
        (tensor._cdata + field for tensor in tensors for field in _TENSOR_FIELDS),
        (address + _FIRST_FIELD for address in (*counters, *storages)),
    )


@cache
def _offsets() -> _Offsets | None:
    """Found by experiment. None unless, in this build of PyTorch, every kind of change then shows."""
    with torch.inference_mode(False), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        probe = _new_probe()
        sharing, apart = probe.detach(), probe.data  # only the first has the probe's counter
        in_object = range(object.__basicsize__, torch._C.TensorBase.__basicsize__, _WORD)
        implementations = [at for at in in_object if _word(id(probe) + at) == probe._cdata]
        counters = [
            at
            for at in _TENSOR_FIELDS
            if _word(probe._cdata + at) == _word(sharing._cdata + at) != _word(apart._cdata + at)
            and _word(probe._cdata + at) >= 1 << 20  # an address, not flags
        ]
        if len(implementations) != 1 or len(counters) != 1:
            return None
        offsets = _Offsets(*implementations, *counters)
        return offsets if all(_shows(change, offsets) for change in _CHANGES) else None


def _new_probe() -> torch.Tensor:
    return torch.zeros(64, dtype=torch.float32, device="cpu")[:32].view([2] * _MOST_INLINE_AXES).data


_CHANGES: list[Callable[[Any], object]] = [
    lambda t: t.add_(1),
    lambda t: t.untyped_storage().resize_(4096),
    lambda t: setattr(t, "data", t.clone()),
    lambda t: setattr(t, "data", t.transpose(-1, -2)),
    lambda t: setattr(t, "data", t[..., :1]),
    lambda t: setattr(t, "data", t.as_strided(t.shape, t.stride(), 1)),
]


def _shows(change: Callable[[Any], object], offsets: _Offsets) -> bool:
    stamps = _of_tensors([probe := _new_probe()], offsets)
    stood = stamps.stand()
    change(probe)
    return stood and not stamps.stand()


def _word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _word_reader(addresses: list[int]) -> Callable[[], bytes]:
    """Reads the words at aligned addresses in one gather, whose cache misses overlap."""
    first = min(addresses)
    shape = ((max(addresses) - first) // _WORD + 1,)
    span = {"version": 3, "shape": shape, "typestr": "=u8", "data": (first, True)}
    memory = np.asarray(types.SimpleNamespace(__array_interface__=span))
    places = (np.array(addresses, np.intp) - first) // _WORD
    return lambda: memory[places].tobytes()
