"""Which kinds of command may be captured, in the syntax of XLA's --xla_gpu_enable_command_buffer."""

from __future__ import annotations

from typing import Any

from miopen_py.errors import BadSetting

CONVOLUTION = "convolution"
FUSION = "fusion"
DEFAULT = frozenset([FUSION, "cublas", "cublaslt", "cudnn", "custom_call"])
KNOWN = DEFAULT | {CONVOLUTION, "collectives", "conditional", "while", "dynamic_slice_fusion"}


def category(name: Any) -> str:
    if not (isinstance(name, str) and name.strip().lower() in KNOWN):
        raise BadSetting(f"unknown capture category {name!r}; there are: {', '.join(sorted(KNOWN))}")
    return name.strip().lower()


def enabled(capture: Any) -> frozenset[str]:
    """Bare names replace the default set, and +name and -name edit it. "" enables nothing."""
    if capture is None:
        return DEFAULT
    if not isinstance(capture, str):
        raise BadSetting(f'capture must be a string such as "+convolution", not {capture!r}')
    words = [word.strip() for word in capture.split(",")] if capture.strip() else []
    edits = [word for word in words if word.startswith(("+", "-"))]
    try:
        names = [category(word[1:] if word in edits else word) for word in words]
    except BadSetting as error:
        raise BadSetting(f"capture={capture!r}: {error}") from None
    if not edits:
        return frozenset(names)
    if len(edits) < len(words):
        raise BadSetting(f"capture={capture!r} mixes bare names with +name and -name")
    chosen = DEFAULT
    for edit, name in zip(edits, names, strict=True):
        chosen = chosen | {name} if edit[0] == "+" else chosen - {name}
    return chosen
