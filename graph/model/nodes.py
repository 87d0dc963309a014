"""The nodes of the graph that accelerates a model.

What is chosen is in the folder, and what was measured in its journal. So a resumed graph starts at
`scan` again, and repeats nothing.
"""

import difflib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from langgraph.types import Command, Send, interrupt

from flopsmith.agents.models import HOW_TO_GET_A_MODEL
from flopsmith.graph.model.choosing import LEAST_GAIN, Batch, named_batch, next_batch
from flopsmith.graph.model.context import Acceleration
from flopsmith.graph.model.keeping import Standing, keep_or_drop
from flopsmith.graph.model.publishing import publish, rescan
from flopsmith.graph.model.region_run import RegionRun, shares_of
from flopsmith.graph.state import Update
from flopsmith.protocol.errors import EnvironmentFault, UsageError
from flopsmith.protocol.model import Region
from flopsmith.store.events import describe_trace
from flopsmith.store.model_folder import Choice
from flopsmith.store.run_set import can_name_a_folder

_State = Mapping[str, Any]


def take_up(work: Acceleration) -> None:
    describe_trace(app=work.plan.app.name, target=work.judge.device.target, model=work.model)


def scan(work: Acceleration, state: _State) -> Update:
    """Finds the best PyTorch setting, and where it spends its time."""
    if work.models.is_builtin and not (work.folder.replayed or work.plan.kernel):
        work.note(f"Only a model can write a region's kernel: {HOW_TO_GET_A_MODEL}.")
    found = work.scan
    work.events.send("scanned", setting=str(found.best), time_us=found.time_us, basis=found.basis)
    work.save()
    return {"folder": str(work.folder.path), "result": {}}


def choose(work: Acceleration, state: _State) -> Command[Any]:
    """Sends the runs that are not over, or else new ones for the regions with the most to gain."""
    is_after_runs = bool(state.get("has_run"))
    regions = [] if is_after_runs else _unfinished(work)
    if not (regions or work.faults):
        regions = _add_batch(work) or _spend_the_reserve(work)
    if not regions:
        return Command(goto="finish")
    work.save()
    jobs = work.make_room(len(regions))
    shares = shares_of(work, regions, jobs)
    folder = state["folder"]
    sends = [
        Send("optimize_region", {"folder": folder, "region": name, "share": shares[name]})
        for name in regions
    ]
    return Command(goto=sends, update={"has_run": True})


def optimize_region(work: Acceleration, state: _State) -> Update:
    """An ordinary run, whose graph is a child of this one."""
    with work.turn():
        RegionRun(work, state["region"]).drive(state["share"])
    return {}


def judge_step(work: Acceleration, state: _State) -> Command[Any]:
    """Keeps the winners that make the whole step faster."""
    standing = keep_or_drop(work)
    publish(work, standing, "waiting" if standing.waiting else "running")
    if standing.waiting:
        return Command(goto="ask")
    return Command(goto="scan_again" if standing.export and not work.faults else "choose")


def scan_again(work: Acceleration, state: _State) -> Update:
    """Finds where the time goes with the kept winners in."""
    rescan(work, keep_or_drop(work))
    return {}


def ask(work: Acceleration, state: _State) -> Update:
    """Interrupts the graph with all waiting prompts. It is resumed with replies, by their names."""
    waiting = work.folder.waiting_prompts()
    prompts = {name: work.folder.files.read(file) for name, (_, file) in waiting.items()}
    answers = interrupt({"prompts": prompts, "folder": state["folder"]})
    work.replies = work.folder.replies_by_name(answers)
    return {"has_run": False}


def finish(work: Acceleration, state: _State) -> Update:
    """Writes the module and the result, and only then raises a fault that was put off."""
    standing, choices = keep_or_drop(work), work.plan.regions.values()
    for region, fault in work.faults.items():
        publish(work, standing, "running")
        raise type(fault)(f"{region}: {fault}") from fault
    result = publish(work, standing, "done", _why_no_more(work), rescan(work, standing))
    if choices and all(choice.problem and not choice.finished_under for choice in choices):
        raise EnvironmentFault(f"No region's run could begin. {result.regions[0].reason}")
    speed = result.speed.model_dump(include={"speedup", "basis"})
    describe_trace(**speed)
    work.events.send("finished", stopped=result.stopped, kept=list(standing.kept), **speed)
    return {"result": result.model_dump(mode="json"), "has_run": False}


def _unfinished(work: Acceleration) -> list[str]:
    return [region for region in work.plan.regions if not RegionRun(work, region).is_over]


def _add_batch(work: Acceleration) -> list[str]:
    plan, wanted = work.plan, _wanted(work)
    if wanted is not None:
        new = [region for region in wanted if region.id not in plan.regions]
        batch = named_batch(new, work.scan.time_us)
    elif _room(work) > 0 and not work.out_of_budget():
        batch = _most_promising(work, keep_or_drop(work))
    else:
        return []
    if batch.gains:
        names = {region.id: region.name for region in work.scan.regions}
        number = max((choice.batch for choice in plan.regions.values()), default=0) + 1
        for region, gain in batch.gains.items():
            if not can_name_a_folder(region):
                raise UsageError(f"The scan names a region {region!r}, which is no folder's name.")
            plan.regions[region] = Choice(name=names[region], batch=number, gain_us=gain)
        plan.reserve_us = batch.reserve
        work.events.send("chosen", regions=batch.gains)
    return list(batch.gains)


def _most_promising(work: Acceleration, standing: Standing) -> Batch:
    """By the times with the kept winners in, and among the regions that have a task."""
    times = rescan(work, standing).times or {one.id: one.time_us for one in work.scan.regions}
    regions = [replace(one, time_us=times.get(one.id, 0)) for one in work.scan.regions]
    candidates = [
        one for one in regions if one.id in work.scan.tasks and one.id not in work.plan.regions
    ]
    kept = [one for one in regions if one.id in standing.kept]
    step_us = (
        standing.verdict.speed.time_us
        if standing.verdict and standing.verdict.speed
        else work.scan.time_us
    )
    return next_batch(candidates, kept, _room(work), step_us)


def _wanted(work: Acceleration) -> list[Region] | None:
    """The regions that the user has named, or that a replay has replies for."""
    regions, folder = work.scan.regions, work.folder
    if work.settings.region:
        return [region for name in work.settings.region for region in _named(name, regions)]
    if folder.replayed is None:
        return None
    answered = folder.regions_to_replay()
    for name in sorted(set(answered) - {region.id for region in regions}):
        work.note(f"The replies for {name} are not played, as the step has no such region here.")
    return [region for region in regions if region.id in answered]


def _named(name: str, regions: list[Region]) -> list[Region]:
    """Of several regions with one name, the one with the most to gain."""
    for field in ("id", "name"):
        if found := [region for region in regions if getattr(region, field) == name]:
            return found[:1]
    known = [region.id for region in regions]
    guess = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name, known, 1))
    raise UsageError(
        f"The step has no region {name!r}.{guess} It has: {', '.join(known)}.\nThe scan is stored, "
        "so give --resume with the folder, and --region again."
    )


def _room(work: Acceleration) -> int:
    """A region whose run could not begin has cost nothing, and does not count."""
    begun = sum(choice.problem is None for choice in work.plan.regions.values())
    return work.settings.max_regions - begun


def _spend_the_reserve(work: Acceleration) -> list[str]:
    """Gives what was held back in vain to the runs that have used up their share."""
    if not work.plan.reserve_us or work.out_of_budget():
        return []
    work.plan.reserve_us = 0
    return [region for region, choice in work.plan.regions.items() if choice.wants_more]


def _why_no_more(work: Acceleration) -> str:
    if work.settings.region:
        return "the named regions have had their runs"
    if work.folder.replayed:
        return "every reply is played"
    if _room(work) <= 0:
        limit = work.settings.max_regions
        return f"the limit of {limit} region{'s' * (limit != 1)} is reached"
    further = "further " * bool(work.plan.regions)
    return (
        work.out_of_budget()
        or f"no {further}region with a task could save {LEAST_GAIN:.0%} of the step"
    )
