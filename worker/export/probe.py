"""Makes the task's calls on the original, to learn the schema of each op."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

from flopsmith.protocol.codec import Message
from flopsmith.worker.export.carried.arguments import flags_in, tensors_of
from flopsmith.worker.export.carried.cases import Case, NoGradient, all_gradients
from flopsmith.worker.export.carried.guarding import random_state
from flopsmith.worker.export.carried.weights import settings_of
from flopsmith.worker.export.outlines import (
    NoOperator,
    form_of,
    named_inputs,
    outline,
    outline_parameter,
)
from flopsmith.worker.export.stage import Stage
from flopsmith.worker.export.watching import watch_winner
from flopsmith.worker.runtime.calls import Bound, Caller, weights_of
from flopsmith.worker.task import is_rare
from flopsmith.worker.tensors import raw_bytes, tensors_in
from flopsmith.worker.triton_api.launches import intercepted

_ANY_ARGUMENTS = inspect.signature(lambda *args: None)


def probe(stage: Stage, start: str, winner: str, stores: list[list[int]]) -> Message:
    task = stage.task
    facts = {
        "module": getattr(task, "MODULE", None),
        "is_described": not callable(task.reference),
        "tf32": stage.tf32,
        **watch_winner(stage, stage.load("winner", winner, as_the_users=True)),
    }
    functions = _Functions(stage, stage.load("start", start, as_the_users=True))
    try:
        for shapes in ("CHECK", "BENCH"):
            for index, shape in enumerate(getattr(task, shapes)):
                is_known = shapes == "CHECK" and index < len(stores)
                functions.add(shapes, index, shape, stores[index] if is_known else [])
    except NoOperator as error:
        return facts | {"no_operator": str(error)}
    return facts | {
        "functions": [each for each in functions.found.values() if each["operators"]],
        "left_out": functions.left_out,
    }


class _Functions:
    def __init__(self, stage: Stage, original: ModuleType) -> None:
        self._stage, self._original = stage, original
        self._reference = stage.task.reference if callable(stage.task.reference) else None
        self.found: dict[str, Message] = {}
        self.left_out: list[str] = []

    def add(self, shapes: str, index: int, shape: Message, stored_to: list[int]) -> None:
        """A BENCH call is too large for the interpreter, and is made on `meta` tensors."""
        runs = shapes == "CHECK" or self._stage.device == "cuda"
        device = self._stage.device if runs else "meta"
        case = self._stage.case(shape, device)
        if "grid" in case.how:
            raise NoOperator(f"`{case.function}` is a raw kernel, whose caller picks its grid")
        caller = case.caller(self._reference) if self._reference else Caller(self._original)
        inputs = case.arguments()
        with self._stage.surroundings(device), torch.no_grad():
            with caller.bound(inputs) as call:
                function = self._function(case, call)
                arguments = self._arguments(case, call)
                record = {"shapes": shapes, "index": index, "arguments": outline(arguments)}
                record |= {"is_rare": is_rare(shape), "has_gradients": bool(case.how.get("wrt"))}
                if runs:
                    written = [t for at, t in enumerate(tensors_in(inputs)) if at in stored_to]
                    places = _places(written, arguments)
                    operator = self._operator(function, call, arguments, places)
                elif (unrun := self._unrun_operator(function, call, arguments)) is None:
                    self.left_out.append(f"{shapes}[{index}]")
                    return
                else:
                    operator = unrun
            if runs:
                operator["integers"].append(_integers(arguments))
                operator["gradients"] = operator["gradients"] or self._gradients(case, caller)
            operator["calls"].append(record)

    def _unrun_operator(self, function: Message, call: Bound, arguments: Message) -> Message | None:
        """Only a call that has run can show which tensors a kernel writes."""
        kind = _form(arguments | {"settings_": None})
        alike = [
            each
            for each in function["operators"]
            if each["kind"] == kind and _has_run_with_its_flags(each, arguments)
        ]
        if not alike:
            return None
        like, form = alike[0], _form(arguments)
        is_only = sum(each["form"] == form for each in alike) == 1
        if is_only and like["form"] == form and like["can_fall_back"]:
            return dict(like)
        try:
            with intercepted(False, lambda launch: None, lambda benchmark: benchmark()):
                operator = self._operator(function, call, arguments, like["mutated"])
        except Exception:  # Its host code reads a value.
            return None
        operator["gradients"] = like["gradients"]
        operator["is_random"] |= like["is_random"]
        return operator

    def _function(self, case: Case, call: Bound) -> Message:
        parameters = self._signature(case, call).parameters.values()
        new = {"name": case.function, "inits": [], "positional": 0, "keywords": [], "operators": []}
        function = self.found.setdefault(case.function, new)
        function["parameters"] = [outline_parameter(each) for each in parameters]
        function["positional"] = max(function["positional"], len(call.args))
        function["keywords"] = list(dict.fromkeys([*function["keywords"], *call.kwargs]))
        if "init" in case.how:
            init = outline(_built_with(case))
            function["inits"] += [init] * (init not in function["inits"])
        return function

    def _signature(self, case: Case, call: Bound) -> inspect.Signature:
        if self._reference:
            run = getattr(self._original, "run", None) or self._reference
            plain = inspect.Parameter.POSITIONAL_OR_KEYWORD
            known = [e.name for e in inspect.signature(run).parameters.values() if e.kind <= plain]
            names = [*known, *(f"input_{at}" for at in range(len(known), len(call.args)))]
            return inspect.Signature([inspect.Parameter(e, plain) for e in names[: len(call.args)]])
        if case.function.endswith(".apply"):
            return _ANY_ARGUMENTS
        if "." in case.function:
            raise NoOperator(f"`{case.function}` is a method, and only functions become ops")
        return inspect.signature(getattr(call.function, "forward", call.function))

    def _arguments(self, case: Case, call: Bound) -> Message:
        bound = self._signature(case, call).bind(*call.args, **call.kwargs)
        bound.apply_defaults()
        arguments = dict(bound.arguments)
        if isinstance(model := call.function, torch.nn.Module):
            settings = settings_of(type(model), *_built_with(case))
            weights = weights_of(model)
            arguments = {"settings_": settings, **arguments, "weights_": weights}
        if not tensors_of(arguments):
            raise NoOperator(f"`{case.function}` takes no tensor")
        return arguments

    def _operator(
        self, function: Message, call: Bound, arguments: Message, written: Sequence[int] = ()
    ) -> Message:
        inputs = list(named_inputs(arguments))
        tensors = {at: e for at, (_, _, e) in enumerate(inputs) if isinstance(e, torch.Tensor)}
        before = {at: (each._version, raw_bytes(each).clone()) for at, each in tensors.items()}
        randomness = random_state()
        result, form = call(), _form(arguments)
        is_random = random_state() != randomness
        operators: list[Message] = function["operators"]
        alike = [each for each in operators if each["form"] == form]
        mutated = [
            at
            for at, (version, data) in before.items()
            if at in written
            or any(at in each["mutated"] for each in alike)
            or tensors[at]._version != version
            or not (data.is_meta or torch.equal(data, raw_bytes(tensors[at])))
        ]
        outputs = itertools.count()

        def returned(tensor: torch.Tensor) -> Message:
            at = next((at for at in mutated if tensors[at] is tensor), None)
            kind, value = ("output", next(outputs)) if at is None else ("argument", at)
            return {"kind": kind, "value": value}

        returns = outline(result, returned)
        for known in alike:  # A call that was not verified may get any of them.
            known["mutated"] = mutated
        if same := [each for each in alike if each["returns"] == returns]:
            same[0]["is_random"] |= is_random
            return same[0]
        operators.append(
            {
                "form": form,
                "kind": _form(arguments | {"settings_": None}),
                "inputs": [(name, kind) for name, kind, _ in inputs],
                "mutated": mutated,
                "returns": returns,
                "outputs": next(outputs),
                "gradients": None,
                "can_fall_back": all(kind == "torch.Tensor" for _, kind, _ in named_inputs(result)),
                "is_random": is_random,
                "integers": [],
                "calls": [],
            }
        )
        return operators[-1]

    def _gradients(self, case: Case, caller: Caller) -> str:
        unseen_by_autograd: list[bool] = []

        def note(launch: Callable[[], Any]) -> Any:
            unseen_by_autograd.append(torch.is_grad_enabled())
            return launch()

        try:
            with intercepted(self._stage.device == "cuda", note, lambda benchmark: benchmark()):
                all_gradients(caller, case.arguments())
        except Exception as error:
            # A backward of the user's that fails here may work elsewhere, and raises if not.
            if isinstance(error, NoGradient | NotImplementedError) or self._reference:
                return "none"
        if unseen_by_autograd and all(unseen_by_autograd):
            return "none"
        return "reference" if case.has_pytorch_reference else "original"


def _built_with(case: Case) -> tuple[tuple[Any, ...], Message, bool]:
    """A module's args and kwargs, and whether it is in training mode."""
    init = case.how["init"]
    return tuple(init["args"]), init["kwargs"], bool(case.how.get("training"))


def _integers(arguments: Message) -> list[int | None]:
    return [value if kind == "int" else None for _, kind, value in named_inputs(arguments)]


def _has_run_with_its_flags(operator: Message, arguments: Message) -> bool:
    own, ran = _integers(arguments), operator["integers"]
    return bool(ran) and all(own[at] in values for at, values in flags_in(ran) if own[at] in (0, 1))


def _places(tensors: list[torch.Tensor], arguments: Message) -> list[int]:
    inputs = enumerate(named_inputs(arguments))
    return [at for at, (_, _, value) in inputs if any(value is each for each in tensors)]


def _form(arguments: Message) -> str:
    return repr(form_of(arguments))
