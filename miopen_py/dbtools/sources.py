"""Opens whatever a user names as another database: one of ours, a bundle, or MIOpen's files."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager

import finddb
from finddb import Location
from finddb.database import FindDb
from miopen_py import settings
from miopen_py.dbtools.importing import import_files
from miopen_py.errors import DatabaseError
from miopen_py.io.skips import Skips
from miopen_py.miopen.in_place import is_miopen_file


@contextmanager
def opened(where: str, skips: Skips, target: str | None = None) -> Iterator[FindDb]:
    """For reading. MIOpen's files are imported into memory, under `target` if one is given."""
    location = Location.parse(settings.location("a database", where))
    path = location.path
    if path is not None and not os.path.exists(path):
        raise DatabaseError(f"{where} does not exist")
    try:
        if path is not None and os.path.isfile(path / settings.BUNDLE_DB):
            location = Location(path / settings.BUNDLE_DB)
        elif path is not None and (path.is_dir() or is_miopen_file(path)):
            with closing(FindDb(Location())) as memory:
                for result in import_files(memory, [path], target):
                    skips.absorb(result.skips)
                yield memory
            return
        with closing(FindDb(location, read_only=True)) as database:
            yield database
    except finddb.Error as error:
        raise DatabaseError(str(error)) from None
