"""A child process that we talk to. It dies with us, even in a hung kernel, with all that it starts."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing import connection
from typing import Any

_EXIT_WAIT_S = 2
_WINDOWS_FAULTS = 0xC000_0000  # the codes from here on are those of exceptions


class Child:
    """`command` is given a further argument, which it passes to `connect_to_parent`."""

    def __init__(self, command: Sequence[str], environ: Mapping[str, str]) -> None:
        self.connection, theirs = connection.Pipe()
        # What the child prints must not mix with our data.
        options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": 2, "env": environ}
        with theirs:
            self._process, self._lifeline = _start(command, theirs.fileno(), options)
        self.pid = self._process.pid

    def is_running(self) -> bool:
        return self._process.poll() is None

    def was_killed(self) -> bool:
        """From outside, as when memory runs short."""
        return sys.platform != "win32" and self._process.returncode == -signal.SIGKILL

    def cause_of_death(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_WAIT_S)
        status = self._process.returncode
        if status is not None and status < 0:
            return f"was killed by signal {-status} ({signal.strsignal(-status)})"
        if status is not None and status >= _WINDOWS_FAULTS:
            return f"crashed with exception 0x{status:X}"
        return f"exited with status {status}"

    def kill(self) -> None:
        """From any thread."""
        if self.is_running():
            _kill(self._process)
        self._process.wait()

    def close(self) -> None:
        self.kill()
        self.connection.close()
        _cut(self._lifeline)

    def disown(self) -> None:
        """In a forked copy of the parent, whose child it is not to kill or to wait for."""
        self._process.returncode = 0


def is_native_fault(error: BaseException | None) -> bool:
    """On Windows, ctypes turns a crash into an exception. The process is of no more use than after one."""
    while error is not None:
        if isinstance(error, OSError):
            code = (getattr(error, "winerror", None) or 0) % (1 << 32)
            if code >= _WINDOWS_FAULTS or str(error).startswith("exception: "):
                return True
        error = error.__cause__
    return False


if sys.platform == "win32":
    import _winapi
    from ctypes import wintypes

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateJobObjectW.restype = wintypes.HANDLE
    _EXTENDED_LIMITS, _KILL_ON_JOB_CLOSE = 9, 0x2000
    _NO_ERROR_DIALOGS = 0x0003

    def _start(command: Sequence[str], channel: int, options: dict[str, Any]) -> tuple[Any, int]:
        """The lifeline is a job. Windows ends its processes when we close it, or die."""
        job = wintypes.HANDLE(_kernel.CreateJobObjectW(None, None))
        limits = (ctypes.c_uint32 * 36)()  # a JOBOBJECT_EXTENDED_LIMIT_INFORMATION
        limits[4] = _KILL_ON_JOB_CLOSE
        if not _kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits)):
            raise ctypes.WinError(ctypes.get_last_error())
        os.set_handle_inheritable(channel, True)
        process: Any = subprocess.Popen(
            [*command, str(channel)],
            startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": [channel]}),
            creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,  # Ctrl-C is the parent's to handle
            **options,
        )
        _kernel.AssignProcessToJobObject(job, wintypes.HANDLE(process._handle))
        return process, job.value or 0

    def _kill(process: Any) -> None:
        process.kill()

    _cut = _winapi.CloseHandle

    def connect_to_parent(argument: str) -> Any:
        _kernel.SetErrorMode(_NO_ERROR_DIALOGS)  # one would make a crash look like a hang
        os.set_handle_inheritable(int(argument), False)
        return connection.PipeConnection(int(argument))

else:
    import fcntl

    def _start(command: Sequence[str], channel: int, options: dict[str, Any]) -> tuple[Any, int]:
        """The lifeline is a pipe, whose closing sends SIGIO to the child's process group."""
        theirs, lifeline = os.pipe()
        with open(theirs, "rb"):
            process = subprocess.Popen(
                [*command, f"{channel},{theirs}"],
                pass_fds=(channel, theirs),
                start_new_session=True,  # Ctrl-C is the parent's to handle
                **options,
            )
        return process, lifeline

    def _kill(process: Any) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS's answer if it has just exited
            os.killpg(process.pid, signal.SIGKILL)

    _cut = os.close

    def connect_to_parent(argument: str) -> Any:
        channel, lifeline = map(int, argument.split(","))
        for descriptor in (channel, lifeline):
            os.set_inheritable(descriptor, False)
        # macOS ignores SIGIO by default, and a handler in Python would wait for a hung kernel.
        libc = ctypes.CDLL(None)
        libc.signal(signal.SIGIO, libc._exit)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        return connection.Connection(channel)
