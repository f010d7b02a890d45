"""Runs `miopen-py` in this process. An exception that would show users a traceback is raised."""

import json

from click.testing import CliRunner

from miopen_py.cli import main


def invoke(*arguments, status=0, **options):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)
    assert result.exit_code == status, result.output
    return result


def data(*arguments, **options):
    return json.loads(invoke(*arguments, "--json", **options).stdout)
