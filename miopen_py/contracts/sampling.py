"""Random operand values, quick to make at any size."""

from __future__ import annotations

import numpy as np

from miopen_py.contracts.dtypes import numpy_dtype
from miopen_py.contracts.problem import Operand

# Larger operands repeat this many values: a prime, so no tile or stride lines up with the period.
_PERIOD = 1_048_573


def random_values(rng: np.random.Generator, operand: Operand, scale: float = 1.0) -> np.ndarray:
    """Normal values times `scale`; for int8, uniform ones over the whole range."""
    count = min(operand.size, _PERIOD)
    if operand.dtype == "int8":
        block = rng.integers(-128, 128, count, np.int8)
    else:
        block = (rng.standard_normal(count, np.float32) * np.float32(scale)).astype(
            numpy_dtype(operand.dtype)
        )
    values = np.empty(operand.size, block.dtype)
    for start in range(0, operand.size, _PERIOD):
        part = values[start : start + _PERIOD]
        part[:] = block[: part.size]
    return values.reshape(operand.shape)
