"""All that the framework asks of the operating system, and so all that differs between systems."""

from miopen_py.system.files import exists
from miopen_py.system.modules import is_imported, parents_modules
from miopen_py.system.processors import (
    THREAD_VARIABLES,
    cpu_quota,
    default_threads,
    processor_name,
    sysctl,
    unpinned,
    usable_cpus,
)
from miopen_py.system.threads import at_fork, fork_safe, no_fork, on_new_thread, uninterrupted

__all__ = [
    "THREAD_VARIABLES",
    "at_fork",
    "cpu_quota",
    "default_threads",
    "exists",
    "fork_safe",
    "is_imported",
    "no_fork",
    "on_new_thread",
    "parents_modules",
    "processor_name",
    "sysctl",
    "uninterrupted",
    "unpinned",
    "usable_cpus",
]
