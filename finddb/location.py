"""Where a find-db is: a SQLite file, memory, or a server."""

from __future__ import annotations

import os
import re
from pathlib import Path
from urllib.parse import quote, unquote

import attrs

_URL = re.compile(r"(?P<dialect>[a-z][a-z0-9]*)(\+\w+)?://(?P<rest>.*)", re.IGNORECASE | re.DOTALL)
# People leave "@" and "/" in passwords unescaped, so the last "@" ends one, unless it began as a port.
_PASSWORD = re.compile(r"(?P<before>^[^/]*//[^:/]*:)(?!\d+(,[^/@]*)?/[^@]*\?)(?P<secret>.*)(?=@)", re.DOTALL)
_PASSWORD_OPTION = re.compile(r"(?P<before>password=)(?P<secret>[^&]*)", re.IGNORECASE)


@attrs.frozen(repr=False)
class Location:
    """A file has a `path`, a server a `url`, and memory neither."""

    path: Path | None = None
    url: str | None = None

    @classmethod
    def parse(cls, where: str | os.PathLike[str]) -> Location:
        text = os.fspath(where)
        if match := _URL.fullmatch(text.strip()):
            text = text.strip()
            if match["dialect"].lower() != "sqlite":
                return cls(
                    url=_PASSWORD.sub(lambda m: m["before"] + quote(unquote(m["secret"]), safe=""), text)
                )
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

    def without_password(self, message: str) -> str:
        for pattern in (_PASSWORD, _PASSWORD_OPTION):
            for match in pattern.finditer(self.url or ""):
                for spelling in filter(None, (match["secret"], unquote(match["secret"]))):
                    message = message.replace(spelling, "***")
        return message

    def __str__(self) -> str:
        if self.url is None:
            return self.text
        return _PASSWORD_OPTION.sub(r"\g<before>***", _PASSWORD.sub(r"\g<before>***", self.url))

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"
