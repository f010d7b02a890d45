"""Invented lines of MIOpen's logs, and the way to small logs rewritten from public reports."""

import miopen_py as mi
from processes import ROOT

REPORTS = ROOT / "tests" / "miopen_py" / "diagnosis" / "reports"
HOSTILE = "X</td><script>document.title=1</script><img/src=x>$(reboot)"


def calls(problem, count=1, prefix="", function="LogCmdConvolution"):
    return f"{prefix}MIOpen(HIP): Command [{function}] ./bin/{mi.driver_command(problem)}\n" * count


def chosen(solver, workspace, ms, prefix=""):
    return f"{prefix}MIOpen(HIP): Info [Find] FW Chosen Algorithm: {solver} , {workspace}, {ms}\n"


def header(architecture, hip="7.2.1", miopen="3.5.1.abc"):
    return (
        f"MIOpen(HIP): Info [get_device_name] Raw device name: {architecture}\n"
        f"MIOpen(HIP): Info [Detect] HIP version {hip}, MIOpen version {miopen}\n"
    )
