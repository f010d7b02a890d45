"""Runs Python in a new process that can import the project and the test support."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parent.parent
NOBODY = 65534

# Root ignores file permissions. Import everything first: the interpreter may lie where others cannot read.
DROP_PRIVILEGES = f"""
import os
if os.geteuid() == 0:
    os.setgroups([]), os.setgid({NOBODY}), os.setuid({NOBODY})
"""


def environment(**extra):
    paths = [str(ROOT), str(SUPPORT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **extra}


def start(*parts, arguments=(), **options):
    source = "\n".join(map(textwrap.dedent, parts))
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": environment(), **options}
    return subprocess.Popen([sys.executable, "-c", source, *map(str, arguments)], text=True, **options)


def run(*parts, **options):
    """The standard output of a script that must succeed."""
    process = start(*parts, **options)
    output, errors = process.communicate(timeout=600)
    assert process.returncode == 0, errors
    return output


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
