"""A region whose Python is PyTorch's."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from miopen_py.graph import region
from miopen_py.torch.arrays import Tensors
from miopen_py.torch.capture.guards import Guards
from miopen_py.torch.capture.recorder import Recorder
from miopen_py.torch.capture.vocabulary import Vocabulary


class Region(region.Region):
    _framework, _new_guards = Tensors, Guards

    def _new_vocabulary(self, layers: Any) -> Callable[..., Vocabulary]:
        return partial(Vocabulary, layers, weakref.WeakValueDictionary())

    def _recorded(self, forward: Any, *given: Any) -> Any:
        return Recorder(*given).run(forward)
