"""What a compiler or compute-sanitizer finds in native code, with the lines of the Python file.

If the sanitizer cannot be run there is a note, not an error.
"""

import re
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher, get_close_matches
from itertools import takewhile
from pathlib import Path

from flopsmith.protocol.failures import Failure, Refused
from flopsmith.protocol.runner import SanitizerReport
from flopsmith.worker.native.compilers import BUILDS_FOLDER, cuda_homes
from flopsmith.worker.vendor_tool import find_tool, run_tool, tail

_MAX_ERRORS = 4
_MAX_LINE_CHARS = 300
_LAST_LINES = 6

# nvcc writes `file(12): error`; gcc and clang write `file:12:3: error`.
_PLACE = re.compile(r"(?P<file>[^\s:(]+)(?:\((?P<nvcc>\d+)\)|:(?P<gcc>\d+))[:,]")
_ERROR = re.compile(
    r"\b(?:(?:fatal |catastrophic )?error(?: #[\w-]+)?|fatal)\s*: (.*)"
    r"|((?:undefined reference|cannot find) .*)",
    re.IGNORECASE,
)
_INSTANTIATED = re.compile(r"at line (?P<nvcc>\d+) of (?P<file>\S+)(?P<gcc>)")
_NOISE = re.compile(r"\[\d+/\d+\] |FAILED: |ninja: |.*Error building extension|collect2: ")
_DETAIL = re.compile(r"\s+(argument|operand) types are: ")


ORIGIN = "origin.txt"
"""In each build's folder: a copy of the Python file that asked for the build."""


_SANITIZER = "compute-sanitizer"
_CHECKS: dict[str, list[str]] = {
    # PyTorch provokes API errors on purpose. Padding keeps an overrun out of the next buffer.
    "memcheck": ["--report-api-errors", "no", "--padding", "256"],
    "racecheck": [],
}
_OPTIONS = ["--target-processes", "application-only", "--show-backtrace", "device"]
# The caching allocator hands out parts of large blocks, inside which an overrun is legal.
_PLAIN_ALLOCATIONS = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
_MAX_REPORT_LINES = 8

_PREFIX = "========= "
_IN_A_KERNEL = re.compile(r"\s+by thread \(|error: race reported", re.IGNORECASE)
_REPORTED_PLACE = re.compile(r"\bin (\S+?):(\d+)")


@dataclass(frozen=True)
class _Error:
    text: str
    line: int | None
    code: str | None

    def __str__(self) -> str:
        where = f"line {self.line}: " if self.line else ""
        quoted = f"\n    {self.code[:_MAX_LINE_CHARS]}" if self.code else ""
        return f"{where}{self.text[:_MAX_LINE_CHARS]}{quoted}"


def refusal(output: str, folder: Path) -> Refused:
    """For the build in `folder`, which failed with this output."""
    # ninja echoes each command, and PyTorch puts its own words before the first.
    lines = [line for line in output.splitlines() if line.strip() and not _NOISE.match(line)]
    # One error a line, since a template repeats its own for each type.
    firsts: dict[int | str, _Error] = {}
    for error in _errors(lines, folder):
        firsts.setdefault(error.line or error.text, error)
    errors = list(firsts.values())
    shown = [str(error) for error in errors[:_MAX_ERRORS]]
    if len(errors) > _MAX_ERRORS:
        shown.append(f"and {len(errors) - _MAX_ERRORS} more")
    shown = shown or [line[:_MAX_LINE_CHARS] for line in lines[-_LAST_LINES:]]
    message = "\n".join(["the native code does not build:", *shown]).replace(f"{folder}/", "")
    return Refused("compile", message, next((error.line for error in errors if error.line), None))


def _errors(lines: list[str], folder: Path) -> Iterator[_Error]:
    # An indented line is quoted code or a detail, whatever words it holds.
    found = {
        row: error
        for row, line in enumerate(lines)
        if not line[0].isspace() and (error := _ERROR.search(line))
    }
    rows = [-1, *found, len(lines)]
    for before, row, after in zip(rows, rows[1:], rows[2:], strict=False):
        details = [line.strip() for line in lines[row + 1 : after] if _DETAIL.match(line)]
        text = "; ".join([(found[row][1] or found[row][2] or "").rstrip(":"), *details[:1]])
        # An error inside a header is blamed on the line that led there.
        nearby = [*lines[row:after], *reversed(lines[before + 1 : row])]
        line, code = next(_places(nearby, folder), (None, None))
        yield _Error(text, line, code)


def _places(lines: list[str], folder: Path) -> Iterator[tuple[int | None, str]]:
    for line in lines:
        place = _PLACE.search(line[:1000]) or _INSTANTIATED.search(line)
        if place is None or "warning" in line:
            continue
        if located := _locate(folder, place["file"], int(place["nvcc"] or place["gcc"])):
            yield located


def _locate(folder: Path, file: str, number: int) -> tuple[int | None, str] | None:
    """A C++ line's number and text in the Python file. None if `file` is not the build's."""
    built = folder / file  # An absolute name stands as it is.
    if not (built.is_file() and built.resolve().is_relative_to(folder.parents[1].resolve())):
        return None
    lines, origin = _lines(built), _lines(folder / ORIGIN)
    if not 0 < number <= len(lines):
        return None
    row = _row_in(origin, lines, number - 1)
    return (None, lines[number - 1]) if row is None else (row + 1, origin[row])


def _row_in(origin: list[str], lines: list[str], row: int) -> int | None:
    matcher = SequenceMatcher(None, lines, origin, autojunk=False)
    tag, start, end, first, last = next(edit for edit in matcher.get_opcodes() if row < edit[2])
    if tag == "equal" or end - start == last - first:
        return first + row - start
    # Formatted or hipified, or in a string that the file defines out of order.
    for low, high in ((first, last), (0, len(origin))):
        for nearest in get_close_matches(lines[row], origin[low:high], n=1):
            return origin.index(nearest, low)
    return None


def _lines(path: Path) -> list[str]:
    return [line.strip() for line in path.read_text(errors="replace").split("\n")]


class _NotChecked(Exception):
    """Completes a sentence that begins with the tool's name."""


def sanitize(command: list[str], folder: Path, timeout: float) -> SanitizerReport:
    """Runs both checks within `timeout` seconds. Lines are found for builds under `folder`."""
    deadline, ran = time.monotonic() + timeout, False
    for check in _CHECKS:
        try:
            report = _run_check(check, command, folder, deadline)
        except (_NotChecked, OSError) as reason:
            return SanitizerReport(ran, gap=f"No {check}: {_SANITIZER} {reason}.")
        ran = True
        if report:
            return SanitizerReport(ran, _sanitizer_failure(check, report, folder))
    return SanitizerReport(ran)


def _run_check(check: str, command: list[str], folder: Path, deadline: float) -> list[str]:
    program = find_tool(_SANITIZER, *(str(home / "bin") for home in cuda_homes()))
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


def _sanitizer_failure(check: str, report: list[str], folder: Path) -> Failure:
    builds = sorted(folder.glob(f"{BUILDS_FOLDER}/*/{ORIGIN}"), key=lambda p: -p.stat().st_mtime)
    text, first = [f"{_SANITIZER}: {check} reports:"], None
    for line in report:
        place = _REPORTED_PLACE.search(line)
        found = place and next(
            filter(None, (_locate(build.parent, place[1], int(place[2])) for build in builds)), None
        )
        if place and found and found[0]:
            first = first or found[0]
            text.append(f"{line[: place.start()][:_MAX_LINE_CHARS]}in line {found[0]}: {found[1]}")
        else:
            text.append(line[:_MAX_LINE_CHARS])
    return Failure.of("sanitizer", "\n".join(text), first)
