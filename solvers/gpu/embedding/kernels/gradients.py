"""The gradients of the sorted terms.

A row is read once and a gradient many times, so the cache is asked to keep the gradients.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from solvers.gpu.embedding.kernels.tables import load_rows


class Gradients(NamedTuple):
    grad_output: Any
    keys: Any  # with the next two, the sorted `Terms`
    places: Any
    scales: Any
    vector: Any  # a constant


@triton.jit
def locate_terms(gradients: Gradients, at: tl.tensor, present: tl.tensor) -> tl.tuple:
    """Where some terms' gradients start, and their scales."""
    places = tl.load(gradients.places + at, present, 0).to(tl.int64)
    scales = 1.0
    if gradients.scales is not None:
        scales = tl.load(gradients.scales + at, present, 0)[:, None]
    return gradients.grad_output + places * gradients.vector, scales


@triton.jit
def load_terms(terms: tl.tuple, dims: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Some columns of located terms, scaled; zero past each one's dim."""
    return load_rows(terms[0], dims, columns, "evict_last") * terms[1]
