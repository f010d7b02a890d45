"""A shell script that has MIOpen retune the misses and suspect hits. It holds no text from any input."""

from __future__ import annotations

from miopen_py.io import tables
from miopen_py.miopen import pasted
from miopen_py.miopen.commands import command_if_any
from miopen_py.miopen.diagnosis.findings import Audit
from miopen_py.miopen.diagnosis.layer import Layer
from miopen_py.miopen.driver import Command
from miopen_py.problems.conv.problem import ConvProblem, FusedConvProblem

# A miss needs a search. A suspect record was made with stored parameters, which must be replaced too.
_MISS, _SUSPECT = "SEARCH", "SEARCH_DB_UPDATE"

_HEADER = """\
#!/bin/sh
# Retunes {count} on {target}, costliest first. Run it on that GPU, with the MIOpen
# that your program uses: the results go into that release's user databases.
PATH="$PATH:${{ROCM_PATH:-/opt/rocm}}/bin"
status=0
"""


def render(audit: Audit) -> str:
    steps: dict[str, str] = {}
    for layer in audit.worst_first:
        if layer.pick and isinstance(layer.problem, ConvProblem) and (layer.suspicions or not layer.hit):
            problem = _tuned_as(layer.problem)
            steps.setdefault(problem.key, _step(problem, layer))
    header = _HEADER.format(count=tables.counted(len(steps), "problem"), target=audit.target)
    return "\n".join([header, *steps.values(), 'exit "$status"\n'])


def _tuned_as(problem: ConvProblem) -> ConvProblem:
    """The problem whose record serves this one."""
    plain = problem.plain if isinstance(problem, FusedConvProblem) else problem
    return plain.replace(constant_weights=False) if plain.constant_weights else plain


def _step(problem: ConvProblem, layer: Layer) -> str:
    command = command_if_any(problem) or ""
    read_back = pasted.sighting("", command.removeprefix(pasted.DRIVER)).command
    keys = [one.key for one in read_back.problems] if isinstance(read_back, Command) else []
    if keys != [problem.key] or "TF32" in problem.key:
        return f"# The driver cannot express {problem.key}: run your program with MIOPEN_FIND_ENFORCE set.\n"
    why, enforce = ("suspect record", _SUSPECT) if layer.suspicions else ("miss", _MISS)
    comment = f"# {why}, {tables.counted(layer.count, 'call')}: {problem.key}"
    return f"{comment}\nMIOPEN_FIND_ENFORCE={enforce} {command} -V 0 || status=1\n"
