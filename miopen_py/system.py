"""A lock that does not stay held in a forked child."""

from __future__ import annotations

import os
import threading


class ProcessLock:
    """For module-level use: it lives as long as the process."""

    def __init__(self) -> None:
        self._renew()
        os.register_at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        self.lock = threading.RLock()
