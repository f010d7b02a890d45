"""Reads MIOpen's logs, and whatever people paste with them."""

from miopen_py.miopen.log.facts import Log, Observed

__all__ = ["Log", "Observed"]
