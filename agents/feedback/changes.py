"""Rates a change by what it did to the code and the profile, never by what a model says of it."""

from dataclasses import dataclass

from flopsmith.agents.attempt import Rating
from flopsmith.agents.feedback.outline import Outline, outline
from flopsmith.profiler.profile import Bottleneck, Profile

_LESS_TRAFFIC = 0.8
# Spills, small tiles and occupancy are left out: tuning alone can cure those.
_CURES: dict[Bottleneck, tuple[Rating, str]] = {
    "unfused": ("Excellent", "Fusion: an intermediate no longer goes through memory"),
    "passes": ("Excellent", "An online algorithm: the repeated passes over the data are gone"),
    "strided": ("Good", "Coalescing: the strided access is gone"),
    "idle_matrix_unit": ("Good", "Tiling: the products now run on the matrix units"),
    "narrow_loads": ("Good", "Vectorisation: the loads are now wide"),
    "small_grid": ("Good", "Split work: the grid now fills the card"),
}


@dataclass(frozen=True)
class Change:
    rating: Rating
    description: str


def classify(parent: str, source: str, before: Profile | None, after: Profile | None) -> Change:
    old, new = outline(parent), outline(source)
    if old and new and old.algorithm == new.algorithm:
        return Change("Poor", "Parameters only: the algorithm is the same")
    # A profile without a time saw nothing, so its lack of findings proves no cure.
    after = after if after and after.time_us else None
    seen = _in_profiles(before, after) if before and after else []
    if old and new:
        seen += _in_code(old, new, before, after)
    tweak = Change("Fair", "A small tweak: no launch or pass is saved")
    return next((c for c in seen if c.rating == "Excellent"), seen[0] if seen else tweak)


def _in_profiles(before: Profile, after: Profile) -> list[Change]:
    changes = []
    if 0 < after.launches < before.launches:
        changes.append(_fusion(before.launches, after.launches))
    less_traffic = 0 < after.bytes_moved < _LESS_TRAFFIC * before.bytes_moved
    cured = {f.bottleneck for f in before.findings} - {f.bottleneck for f in after.findings}
    for bottleneck, (rating, description) in _CURES.items():
        if bottleneck in cured and (rating == "Good" or after.bytes_moved < before.bytes_moved):
            changes.append(Change(rating, description))
    if less_traffic:
        share = 1 - after.bytes_moved / before.bytes_moved
        changes.append(Change("Good", f"Tiling: {share:.0%} fewer bytes are moved"))
    return changes


def _in_code(
    old: Outline, new: Outline, before: Profile | None, after: Profile | None
) -> list[Change]:
    changes = []
    # Loops and launches may only have moved, or sit in branches: profiles know better.
    if before and after:
        saves_work = after.bytes_moved < before.bytes_moved
    else:
        saves_work = len(new.launch_lines) <= len(old.launch_lines)
        if 0 < len(new.launch_lines) < len(old.launch_lines):
            changes.append(_fusion(len(old.launch_lines), len(new.launch_lines)))
    passes, fewer = len(old.pass_lines), max(len(new.pass_lines), 1)
    if fewer < passes and saves_work:
        description = f"An online algorithm: passes over the data fell from {passes} to {fewer}"
        changes.append(Change("Excellent", description))
    gained = new.operations - old.operations
    if "dot" in gained:
        changes.append(Change(*_CURES["idle_matrix_unit"]))
    if new.has_tiles and not old.has_tiles:
        changes.append(Change("Good", "Tiling: programs now work on 2-D tiles"))
    if "atomic_add" in gained:
        changes.append(Change("Good", "Split work: programs now share a reduction"))
    if "swizzle2d" in gained:
        changes.append(Change("Good", "Tile order: neighbouring programs now share inputs"))
    return changes


def _fusion(before: int, after: int) -> Change:
    return Change("Excellent", f"Fusion: launches fell from {before} to {after}")
