"""What the machine code says: how wide each access is, and which matrix instruction it uses."""

import re

from flopsmith.worker.analysis.ttir import Place

_LOCATION = re.compile(r"\s*\.loc\s+\d+\s+(\d+)\s+(\d+)")
_PTX_ACCESS = re.compile(r"\b(ld|st|atom|red)\.global\S*?(?:\.v(\d))?\.[bfsu]+(\d+)(x2)?\s")
_PTX_ASYNC_COPY = re.compile(r"\bcp\.async\.c[ag]\.shared\.global.*?\],.*?\], (\w+)")
_AMD_ACCESS = re.compile(r"\s*(?:global|buffer|flat)_(load|store|atomic)_(\w+)")
_MATRIX = re.compile(r"\b(v_s?mfma\w+|v_wmma\w+|wgmma\.mma_async|tcgen05\.mma|mma\.sync)")
_DEBUG_SECTION = re.compile(r"(?s)\.section\s+\.debug.*?(?=\.(?:section|text|entry)\s|\Z)")
_REMARK = re.compile(r"(?m)^[ \t]*\.(?:loc|file)\s.*|//.*|(?:^|[ \t]);.*")
_PTX_KINDS = {"ld": "load", "st": "store", "atom": "atomic", "red": "atomic"}
_AMD_BITS = {"byte": 8, "short": 16, "dwordx2": 64, "dwordx3": 96, "dwordx4": 128}


def access_widths(assembly: str) -> dict[tuple[Place, str], int]:
    """The most bits that one thread moves in one instruction, by source place and kind."""
    widths: dict[tuple[Place, str], int] = {}
    place, inline = (0, 0), False
    for line in assembly.splitlines():
        if line.endswith(" inline asm"):
            # Locations in there count the snippet's own lines, not the source's.
            inline = "begin" in line
        elif not inline and (found := _LOCATION.match(line)):
            place = (int(found[1]), int(found[2]))
        elif access := _access(line):
            kind, bits = access
            widths[place, kind] = max(bits, widths.get((place, kind), 0))
    return widths


def matrix_instruction(assembly: str) -> str | None:
    found = _MATRIX.search(assembly)
    return found[1] if found else None


def can_pipeline(assembly: str) -> bool:
    """NVIDIA pipelines through asynchronous copies alone, and narrow loads get none."""
    return "amdgcn" in assembly or "cp.async" in assembly


def _access(line: str) -> tuple[str, int] | None:
    if found := _AMD_ACCESS.match(line):
        sizes = [bits for name, bits in _AMD_BITS.items() if name in found[2]]
        sizes += map(int, re.findall(r"^[biu](\d+)", found[2]))
        return found[1], sizes[0] if sizes else 32
    if found := _PTX_ACCESS.search(line):
        return _PTX_KINDS[found[1]], int(found[2] or 1) * int(found[3]) * (2 if found[4] else 1)
    if found := _PTX_ASYNC_COPY.search(line):
        return "load", 8 * int(found[1], 0)
    return None


def instructions(assembly: str) -> str:
    """PTX or AMDGCN without what only points back to the source."""
    code = _DEBUG_SECTION.sub("", assembly)
    return " ".join(_REMARK.sub("", code).split())
