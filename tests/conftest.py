import os
import tempfile

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # One kernel cache for the whole run, which parallel test processes inherit; never the developer's own.
    if "MIOPEN_PY_CACHE" not in os.environ:
        cache = tempfile.TemporaryDirectory(prefix="miopen-py-kernels-")
        config.add_cleanup(cache.cleanup)
        os.environ["MIOPEN_PY_CACHE"] = cache.name


@pytest.fixture(autouse=True)
def own_find_db(tmp_path, monkeypatch):
    monkeypatch.setenv("MIOPEN_PY_DB", str(tmp_path / "default.db"))
    monkeypatch.delenv("MIOPEN_PY_SYSTEM_DB", raising=False)


@pytest.fixture
def postgres():
    import postgres_server

    with postgres_server.running() as server:
        yield server
