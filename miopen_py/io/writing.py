"""Writes a file whole or not at all."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from miopen_py.errors import Error, reraise_interruption


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` if the block ends well."""
    try:
        if path.is_char_device() or path.is_fifo():  # such as /dev/stdout, which must not be replaced
            yield path
            return
        target = Path(os.path.realpath(path))
        with tempfile.TemporaryDirectory(prefix=".miopen-py-", dir=target.parent) as directory:
            yield (draft := Path(directory, path.name))
            os.replace(draft, target)
    except OSError as error:
        reraise_interruption(error)
        raise Error(f"cannot write {path}: {error.strerror}") from None


def write_text(path: Path, text: str, *, executable: bool = False) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="replace")
        if executable and draft.is_file():
            mode = draft.stat().st_mode
            draft.chmod(mode | (mode & 0o444) >> 2)
