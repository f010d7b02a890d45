"""Runs PyTorch models on our kernels: `fast = optimize(model)`, or `torch.compile(backend="miopen_py")`."""

from miopen_py.errors import import_extra

import_extra("torch", "torch", "miopen_py.torch")

from miopen_py.graph.report import LayerReport, ModelReport  # noqa: E402
from miopen_py.torch.embedding import EmbeddingTables  # noqa: E402
from miopen_py.torch.module import OptimizedModule, optimize, problems_of  # noqa: E402

__all__ = ["EmbeddingTables", "LayerReport", "ModelReport", "OptimizedModule", "optimize", "problems_of"]
