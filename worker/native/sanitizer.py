"""Runs a command under compute-sanitizer. If that cannot be done there is a note, not an error."""

import re
import tempfile
import time
from itertools import takewhile
from pathlib import Path

from flopsmith.protocol.failures import Failure
from flopsmith.protocol.runner import SanitizerReport
from flopsmith.worker.native.compilers import BUILDS_FOLDER, cuda_homes
from flopsmith.worker.native.diagnostics import ORIGIN, locate
from flopsmith.worker.vendor_tool import find_tool, run_tool, tail

_NAME = "compute-sanitizer"
_CHECKS: dict[str, list[str]] = {
    # PyTorch provokes API errors on purpose. Padding keeps an overrun out of the next buffer.
    "memcheck": ["--report-api-errors", "no", "--padding", "256"],
    "racecheck": [],
}
_OPTIONS = ["--target-processes", "application-only", "--show-backtrace", "device"]
# The caching allocator hands out parts of large blocks, inside which an overrun is legal.
_PLAIN_ALLOCATIONS = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
_MAX_REPORT_LINES = 8
_MAX_LINE_CHARS = 300

_PREFIX = "========= "
_IN_A_KERNEL = re.compile(r"\s+by thread \(|error: race reported", re.IGNORECASE)
_PLACE = re.compile(r"\bin (\S+?):(\d+)")


class _NotChecked(Exception):
    """Completes a sentence that begins with the tool's name."""


def sanitize(command: list[str], folder: Path, timeout: float) -> SanitizerReport:
    """Runs both checks within `timeout` seconds. Lines are found for builds under `folder`."""
    deadline, ran = time.monotonic() + timeout, False
    for check in _CHECKS:
        try:
            report = _run(check, command, folder, deadline)
        except (_NotChecked, OSError) as reason:
            return SanitizerReport(ran, gap=f"No {check}: {_NAME} {reason}.")
        ran = True
        if report:
            return SanitizerReport(ran, _described(check, report, folder))
    return SanitizerReport(ran)


def _run(check: str, command: list[str], folder: Path, deadline: float) -> list[str]:
    program = find_tool(_NAME, *(str(home / "bin") for home in cuda_homes()))
    if program is None:
        raise _NotChecked("is not installed")
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as name:
        log, output = Path(name, "log.txt"), Path(name, "output.txt")
        log.touch()
        options = ["--tool", check, *_CHECKS[check], *_OPTIONS, "--print-limit", "20"]
        status = run_tool(
            [program, *options, "--log-file", str(log), *command],
            output,
            deadline - time.monotonic(),
            **_PLAIN_ALLOCATIONS,
        )
        lines = [line[len(_PREFIX) :] for line in tail(log).splitlines()]
        last_words = tail(output).strip().splitlines()[-1:]
    if report := _first_report(lines):
        return report
    if status is None:
        raise _NotChecked("ran out of time")
    if status or not any(re.search(r"SUMMARY: .*\b0 errors", line) for line in lines):
        complaints = [line for line in lines if re.search("error", line, re.IGNORECASE)]
        causes = [*(line for line in complaints if "SUMMARY" not in line), *last_words, *complaints]
        cause = causes[0][:_MAX_LINE_CHARS] if causes else "no message"
        raise _NotChecked(f"reached no verdict (status {status}: {cause})")
    return []


def _first_report(lines: list[str]) -> list[str]:
    """A heading and its indented lines. The tool's complaints about itself name no thread."""
    for row, heading in enumerate(lines):
        if heading[:1].strip():
            body = takewhile(lambda line: line.startswith(" ") and line.strip(), lines[row + 1 :])
            report = [heading, *body]
            if any(map(_IN_A_KERNEL.match, report)):
                return [line.strip() for line in report[:_MAX_REPORT_LINES]]
    return []


def _described(check: str, report: list[str], folder: Path) -> Failure:
    builds = sorted(folder.glob(f"{BUILDS_FOLDER}/*/{ORIGIN}"), key=lambda p: -p.stat().st_mtime)
    text, first = [f"{_NAME}: {check} reports:"], None
    for line in report:
        place = _PLACE.search(line)
        found = place and next(
            filter(None, (locate(build.parent, place[1], int(place[2])) for build in builds)), None
        )
        if place and found and found[0]:
            first = first or found[0]
            text.append(f"{line[: place.start()][:_MAX_LINE_CHARS]}in line {found[0]}: {found[1]}")
        else:
            text.append(line[:_MAX_LINE_CHARS])
    return Failure.of("sanitizer", "\n".join(text), first)
