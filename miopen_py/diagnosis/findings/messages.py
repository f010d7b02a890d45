"""The log's errors and warnings, each with its cause where that is known."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import attrs

from miopen_py.diagnosis import figures
from miopen_py.diagnosis.case import CK_MISSING, Case
from miopen_py.diagnosis.finding import Finding, Remedy, Severity, quoted
from miopen_py.diagnosis.findings.remedies import FAST_IS_OVERRIDDEN, WITHOUT_MIOPEN
from miopen_py.diagnosis.outcome import FIND_MODE, Outcome
from miopen_py.diagnosis.what_if import NEWER_WHEEL
from miopen_py.miopen.log.facts import Message
from miopen_py.miopen.releases import ReleaseName

FURY_OFF = {"MIOPEN_DEBUG_AMD_WINOGRAD_FURY_RXS_F2X3": "0"}
WINOGRAD_OFF = {"MIOPEN_DEBUG_CONV_WINOGRAD": "0"}

_RETRY = "Run the program with MIOPEN_LOG_LEVEL=6 and MIOPEN_ENABLE_LOGGING_CMD=1"
_SMALLER = Remedy("Use a smaller batch, or tile the input")


@attrs.frozen
class Symptom:
    pattern: str
    title: str
    cause: str
    remedies: Callable[[Case], Sequence[Remedy]]
    kind: str = "error"
    severity: Severity = Severity.FAILS


def _says(*actions: tuple[str, str]) -> Callable[[Case], Sequence[Remedy]]:
    return lambda case: [Remedy(*action) for action in actions]


def _avoid_timing(case: Case) -> list[Remedy]:
    if case.mirror.find_mode == "FAST":
        return []
    return [Remedy.setting({FIND_MODE: "FAST"}, case.windows, "nothing is timed")]


def _ship_find_db(case: Case) -> list[Remedy]:
    mirror = case.mirror
    first = ReleaseName.parse(mirror.first_release_with_find_db() or "") if case.knows_card else None
    if first is None:
        effect = "it fills in for the missing one, which no release that we know ships"
        return [Remedy("Keep the user database between runs", effect)]
    if mirror.release.source != "default" and not mirror.release.name < first:
        return [
            Remedy("Install the newest package of MIOpen", f"from ROCm {first} on it should have the file")
        ]
    return [Remedy(f"Upgrade to ROCm {first} or later", f"it ships a find-db for {mirror.architecture}")]


def _without_fury(case: Case) -> list[Remedy]:
    effect = "Winograd Fury, whose kernels have illegal opcodes on gfx115x, is left out"
    return [Remedy.setting(FURY_OFF, case.windows, effect)] * may_run_fury(case)


def _avoid_bad_kernel(case: Case) -> list[Remedy]:
    remedies = _without_fury(case)
    if case.windows:
        remedies += _avoid_timing(case)  # the watchdog stops a long naive kernel
    return [*remedies, Remedy(f"{_RETRY}, and AMD_SERIALIZE_KERNEL=3", "the last command is the culprit")]


def _help_compiler(case: Case) -> list[Remedy]:
    headers = "Visual Studio's Build Tools" if case.windows else "libstdc++-dev"
    install = Remedy(f"Install the C++ headers, from {headers}", "it helps where a header is not found")
    others = [Remedy("Use one ROCm release throughout, and one that lists this card"), WITHOUT_MIOPEN]
    texts = [message.text for message in case.log.messages.values() if ": error: " in message.text]
    return others if texts and not any("not found" in text for text in texts) else [install, *others]


def _avoid_inexact(case: Case) -> list[Remedy]:
    failed = [layer for layer in case.layers if layer.seen.failed] or case.layers
    if any(map(sums_in_fp16, failed)):
        return [Remedy.setting(WINOGRAD_OFF, case.windows, "no solver sums in FP16")]
    switches = filter(None, (case.mirror.switch(layer.solver) for layer in failed if layer.solver))
    return [Remedy.setting({switch: "0"}, case.windows, "that solver is left out") for switch in switches][:1]


SYMPTOMS = [
    Symptom(
        "Invalid elapsed time",
        'Find cannot time its solvers: "Invalid elapsed time"',
        "The GPU's timer returned zero, as it also does when a kernel fails. Find then stores nothing, "
        "so each problem is searched again.",
        lambda case: [*(_avoid_timing(case) or [FAST_IS_OVERRIDDEN]), WITHOUT_MIOPEN],
    ),
    Symptom(
        CK_MISSING,
        "The Composable Kernel (CK) library for this card is missing",
        "The wheel lacks it, so no CK solver applies, and its layers fall to GEMM or naive.",
        _says((NEWER_WHEEL, "the CK solvers compete")),
        "missing-file",
        Severity.SLOWS,
    ),
    Symptom(
        r"File is unreadable: .*\.fdb\.txt",
        "There is no system find-db for this card",
        "That is harmless by itself, but every new problem misses and starts a search.",
        _ship_find_db,
        "missing-file",
        Severity.HARMLESS,
    ),
    Symptom(
        r"(?:Missing|Unable to read) system database file|File is unreadable",
        "A database of precompiled kernels or tuning parameters is missing",
        "That is harmless: kernels are compiled at first use and cached, so only the first run is slower.",
        _says(("Keep MIOpen's cache, ~/.cache/miopen, between runs", "each kernel is compiled once")),
        "missing-file",
        Severity.HARMLESS,
    ),
    Symptom(
        r"Ill-formed record|database disk image is malformed|Error parsing payload",
        "A database file of MIOpen's is damaged",
        "A crash, or two machines writing at once, left broken lines in it.",
        _says(("Move the file that the line names out of its folder", "MIOpen makes a new one")),
    ),
    Symptom(
        r"SQLite|sqlite_db|filesystem|lockfile|\.lock\b|File is unwritable|Permission denied",
        "MIOpen cannot use its user database or kernel cache",
        "Their folder is read-only or full, is another user's, or is shared over a network.",
        _says(("Point MIOPEN_USER_DB_PATH and MIOPEN_CUSTOM_CACHE_DIR at a local, writable folder", "")),
    ),
    Symptom(
        r"invalid device function|no kernel image|NoBinaryForGpu|TensileLibrary",
        "This build has no kernels for the card",
        "PyTorch, rocBLAS or MIOpen was built for other architectures.",
        _says(("Install a build for this card, and check any HSA_OVERRIDE_GFX_VERSION", "")),
    ),
    Symptom(
        r"HIPRTC|hiprtc|comgr|Code object build failed|\[Build(?:Hip|Ocl|Asm)\]|pp:\d+:\d+: .*error: ",
        "MIOpen cannot compile one of its kernels",
        "Its compiler lacks the C++ headers, does not know the card, or is from another ROCm release.",
        _help_compiler,
    ),
    Symptom(
        "invalid configuration argument",
        "A kernel of MIOpen's could not be launched",
        "Its grid was too large for the GPU, as the naive solver's is for a very large tensor.",
        lambda case: [_SMALLER, *_avoid_timing(case)],
    ),
    Symptom(
        r"(?i)out ?of ?memory|AllocFailed|Memory not available|allocate buffer",
        "The GPU's memory ran out",
        "Find allocates the largest workspace that any solver wants, and im2col's can take gigabytes.",
        lambda case: [*_avoid_timing(case), _SMALLER],
    ),
    Symptom(
        r"(?i)illegal.?(?:instruction|memory)|Memory access fault|GPU Hang|launch.?failure|APERTURE",
        "A GPU kernel crashed or was stopped",
        "The runtime reports it late, so the log's last layer is only the likely one.",
        _avoid_bad_kernel,
    ),
    Symptom(
        r"Convolution(?: Data| Weights)? FAILED",
        "The driver's verification failed",
        "The solver's result is further from the reference than the driver allows.",
        _avoid_inexact,
    ),
    Symptom(
        r"Search (?:Start|Ended): |Searching the best solution|\[(?:Monitor|GenericSearch)\]",
        "MIOpen is tuning its solvers, which can take minutes for each layer",
        "PyTorch's cudnn.benchmark=True, MIOPEN_FIND_ENFORCE and the TRUST_VERIFY modes ask for that.",
        _says(
            ("Set torch.backends.cudnn.benchmark = False, and unset MIOPEN_FIND_ENFORCE", "nothing is tuned"),
            ("Let it finish once, and keep the user database", "the results are reused"),
        ),
        "search-cost",
        Severity.SLOWS,
    ),
    Symptom(
        "No invoker was registered",
        "A convolution ran with no Find before it",
        "MIOpen needs a successful Find for each problem in each process.",
        _says(("Call Find first, or cure the error that made it fail", "")),
    ),
    Symptom(
        r"Wrong MIOPEN_|Invalid value for env",
        "A variable of MIOpen's has a value that it does not know",
        "MIOpen then takes the default, or stops.",
        _says(("Correct or unset the variable; cmd keeps any quotes and spaces in a value", "")),
    ),
]


def may_run_fury(case: Case) -> bool:
    """On gfx115x, whose FP16 kernels of it have illegal opcodes."""
    mirror = case.mirror
    if not (case.knows_card and mirror.architecture.startswith("gfx115")) or FURY_OFF.keys() & case.variables:
        return False
    return case.log.loaded_fury or any(
        "Fury" in (layer.solver or "") or mirror.obstacle(layer.asked, "ConvWinoFuryRxS<2-3>") is None
        for layer in case.layers
    )


def sums_in_fp16(layer: Outcome) -> bool:
    return layer.algorithm == "Winograd" and layer.asked.dtype == "fp16"


def findings(case: Case) -> Iterator[Finding]:
    known: dict[Symptom, list[Message]] = defaultdict(list)
    for message in case.log.messages.values():
        if symptom := _symptom_of(message):
            known[symptom].append(message)
    for symptom, messages in known.items():
        is_fatal = any(message.is_error for message in messages)  # what MIOpen only warns of does not stop it
        yield Finding(
            kind=symptom.kind,
            title=symptom.title,
            cause=symptom.cause,
            remedies=symptom.remedies(case),
            layers=_layers(case, messages),
            severity=symptom.severity if is_fatal else max(symptom.severity, Severity.SLOWS),
            quotes=list(map(quoted, sorted(messages, key=lambda message: not message.is_error))),
        )
    sequels = _sequels(case)
    if unknown := [message for message in _unmatched(case) if message.is_error and message not in sequels]:
        retry = Remedy(_RETRY, "the lines before the error then show its cause")
        yield Finding(
            kind="error",
            title=f"The log has {figures.counted(len(unknown), 'error')} whose cause it does not show",
            cause="",
            remedies=[*_without_fury(case), retry],
            layers=_layers(case, unknown),
            severity=Severity.FAILS,
            quotes=list(map(quoted, unknown)),
        )


def remarks(case: Case) -> Iterator[str]:
    """The lines that no finding quotes."""
    yield from (f"The program then reported: {quoted(message)}" for message in _sequels(case))
    yield from (f"MIOpen warns: {quoted(message)}" for message in _unmatched(case) if not message.is_error)


def _unmatched(case: Case) -> list[Message]:
    messages = case.log.messages.values()
    return [message for message in messages if not (message.says_no_algorithm or _symptom_of(message))]


def _sequels(case: Case) -> list[Message]:
    """The bare statuses that a framework prints after an error that says more."""
    statuses = [message for message in _unmatched(case) if message.is_status]
    return statuses if len(statuses) < sum(one.is_error for one in case.log.messages.values()) else []


def _symptom_of(message: Message) -> Symptom | None:
    possible = (symptom for symptom in SYMPTOMS if not (message.is_error and symptom.kind == "search-cost"))
    return next((symptom for symptom in possible if re.search(symptom.pattern, message.text)), None)


def _layers(case: Case, messages: Sequence[Message]) -> list[Outcome]:
    keys = {key for message in messages if message.is_error for key in message.keys}
    return [layer for layer in case.layers if layer.problem.key in keys] if keys else []
