"""Data goes to standard output; warnings and errors go to standard error, with no traceback."""

from __future__ import annotations

import json
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import IO, Any

import click

from miopen_py.errors import Error, describe
from miopen_py.io import tables

_DATA = "miopen_py.data_stream"


class ReportingGroup(click.Group):
    def main(self, *arguments: Any, **options: Any) -> Any:
        """Click lets every failure of the system through but a broken pipe, even in `--help`."""
        try:
            return super().main(*arguments, **options)
        except OSError as error:
            _discard(sys.stdout)
            try:
                click.ClickException(tables.printable(_without_passwords(_trouble(error)))).show()
            except OSError:
                _discard(sys.stderr)
            sys.exit(1)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _plain_warnings():
                return super().invoke(ctx)
        except Error as error:
            lines = _without_passwords(str(error)).split("\n")
            raise click.ClickException("\n".join(map(tables.printable, lines))) from None
        except click.UsageError as error:
            if (hidden := _without_passwords(error.format_message())) == error.format_message():
                raise
            raise click.UsageError(hidden, error.ctx) from None
        except MemoryError as error:
            raise click.ClickException(f"not enough memory ({describe(error)})") from None
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(130)


def _trouble(error: OSError) -> str:
    if error.filename is not None:
        return f"cannot use {error.filename}: {error.strerror}"
    try:
        os.getcwd()
    except OSError:
        return "the working directory no longer exists"
    return error.strerror or describe(error)


def _discard(stream: IO[str] | None) -> None:
    """Else Python would try what is left in it again on its way out, and complain."""
    with suppress(OSError, ValueError):
        if stream is not None:
            try:
                stream.flush()
            except OSError:
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _without_passwords(message: str) -> str:
    """A database URL in the wrong place is quoted like any other bad argument, perhaps as a path."""
    return re.sub(r"(\w:[/\\]+[^\s:/\\]*:)\S*(?=@)|(password=)[^\s&']*", r"\1\2***", message)


@contextmanager
def _plain_warnings() -> Iterator[None]:
    def show(message: Warning | str, *details: Any, **more: Any) -> None:
        click.echo(f"Warning: {tables.printable(_without_passwords(str(message)))}", err=True)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield


@contextmanager
def data_only() -> Iterator[None]:
    """Keeps standard output for `show`: what a plug-in prints is not our data."""
    if sys.stdout is None:
        raise Error("cannot write to standard output: it is closed")
    click.get_current_context().meta[_DATA] = sys.stdout
    with redirect_stdout(sys.stderr):
        yield


def show(*paragraphs: object) -> None:
    text, stream = "\n\n".join(map(str, paragraphs)), click.get_current_context().meta[_DATA]
    encoding = getattr(stream, "encoding", None) or "utf-8"
    try:
        click.echo(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)
    except BrokenPipeError:
        raise  # `| head` wants no message
    except OSError as error:
        _discard(stream)
        raise Error(f"cannot write to standard output: {error.strerror}") from None


def show_json(data: Any) -> None:
    show(json.dumps(data, indent=2, allow_nan=False))
