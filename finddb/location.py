"""Where a find-db is: a SQLite file, memory, or a server."""

from __future__ import annotations

import os
import re
from pathlib import Path
from urllib.parse import unquote

import attrs

_URL = re.compile(r"(?P<dialect>[a-z][a-z0-9]*)(\+\w+)?://(?P<rest>.*)", re.IGNORECASE | re.DOTALL)
_PASSWORD = re.compile(r"(?<=://)([^:/@]*:).*(?=@)|(password=)[^&]*", re.IGNORECASE | re.DOTALL)


@attrs.frozen(repr=False)
class Location:
    """A file has a `path`, a server a `url`, and memory neither."""

    path: Path | None = None
    url: str | None = None

    @classmethod
    def parse(cls, where: str | os.PathLike[str]) -> Location:
        text = os.fspath(where)
        if match := _URL.fullmatch(text):
            if match["dialect"].lower() != "sqlite":
                return cls(url=text)
            text = unquote(match["rest"].removeprefix("/").partition("?")[0]) or ":memory:"
        if text == ":memory:":
            return cls()
        return cls(path=Path(os.path.abspath(os.path.expanduser(text))))

    @property
    def in_memory(self) -> bool:
        return self.path is None and self.url is None

    @property
    def text(self) -> str:
        """What `parse` reads back, password included."""
        return self.url or str(self.path or ":memory:")

    def __str__(self) -> str:
        return _PASSWORD.sub(r"\1\2***", self.url) if self.url else self.text

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"
