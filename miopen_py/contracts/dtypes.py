"""Element types, by the names that problems use."""

from __future__ import annotations

from functools import cache

import numpy as np

ITEM_SIZES = {"fp32": 4, "fp16": 2, "bf16": 2, "int8": 1, "int32": 4, "int64": 8}


@cache
def numpy_dtype(name: str) -> np.dtype:
    """The NumPy type for a name such as "fp32" or "bf16"."""
    if name == "bf16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name.replace("fp", "float"))
