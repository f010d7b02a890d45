import pytest

from command_line import data
from miopen_files import write


@pytest.fixture
def log(tmp_path):
    return lambda *lines, name="run.log": write(tmp_path / name, *lines)


@pytest.fixture
def doctor(log):
    """The diagnosis of these lines, with its first finding of each kind under "kinds"."""

    def doctor(*lines, options=(), **variables):
        environ = {f"MIOPEN_{name}": value for name, value in variables.items()}
        found = data("doctor", log(*lines), *options, env=environ)
        return found | {"kinds": {finding["kind"]: finding for finding in reversed(found["findings"])}}

    return doctor
