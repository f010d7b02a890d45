"""A real PostgreSQL on loopback, run by an unprivileged user when the tests run as root."""

import glob
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from processes import NOBODY, wait_for

PASSWORD = "hunter@2/x"
_USER = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}


def unused_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    def __init__(self, programs, directory):
        self._programs, self.directory, self.port = programs, directory, unused_port()
        self.url = f"postgresql://tuner:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        (directory / "password").write_text(PASSWORD)
        self._run("initdb", "--no-sync", "--username=tuner", "--auth=scram-sha-256", "--pwfile=password")

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k {self.directory} -c fsync=off"
        self._run("pg_ctl", "start", "--wait", "--log=log", f"--options={options}")

    def stop(self, check=True):
        self._run("pg_ctl", "stop", "--mode=immediate", check=check)

    def _run(self, program, *arguments, check=True):
        command = [self._programs / program, *arguments, "--pgdata=data"]
        done = subprocess.run(command, cwd=self.directory, capture_output=True, text=True, **_USER)
        assert done.returncode == 0 or not check, done.stderr


@contextmanager
def running():
    found = sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb")) or [shutil.which("initdb")]
    if found[-1] is None:
        pytest.skip("PostgreSQL is not installed")
    with tempfile.TemporaryDirectory() as directory:
        if os.geteuid() == 0:
            os.chown(directory, NOBODY, NOBODY)
        server = Server(Path(found[-1]).parent, Path(directory))
        try:
            server.start()
            yield server
        finally:
            server.stop(check=False)


@contextmanager
def pooled(server):
    """The URL of a PgBouncer before that server, which gives each transaction the next of its sessions."""
    if (program := shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")) is None:
        pytest.skip("PgBouncer is not installed")
    port = unused_port()
    (server.directory / "users").write_text(f'"tuner" "{PASSWORD}"\n')
    (server.directory / "pooler.ini").write_text(
        f"[databases]\npostgres = host=127.0.0.1 port={server.port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir = {server.directory}\n"
        "auth_type = scram-sha-256\nauth_file = users\npool_mode = transaction\nserver_round_robin = 1\n"
    )
    with subprocess.Popen([program, "--quiet", "pooler.ini"], cwd=server.directory, **_USER) as pooler:
        try:
            wait_for(lambda: pooler.poll() is not None or (server.directory / f".s.PGSQL.{port}").exists())
            assert pooler.poll() is None
            yield server.url.replace(f":{server.port}/", f":{port}/")
        finally:
            pooler.kill()
