"""Storage for tuning results: records and trials by (target, key). It knows nothing of what they mean.

`finddb.database` holds the database itself; importing it imports SQLAlchemy.
"""

from finddb import forking as _forking  # noqa: F401 (its hooks must precede any fork that waits for us)
from finddb.location import Location
from finddb.model import (
    FORMAT_VERSION,
    Busy,
    DamagedRow,
    Entry,
    Error,
    Hardware,
    Model,
    Outcome,
    Parameters,
    Record,
    Trial,
    config_text,
    unstorable,
)

__all__ = [
    "FORMAT_VERSION",
    "Busy",
    "DamagedRow",
    "Entry",
    "Error",
    "Hardware",
    "Location",
    "Model",
    "Outcome",
    "Parameters",
    "Record",
    "Trial",
    "config_text",
    "unstorable",
]
