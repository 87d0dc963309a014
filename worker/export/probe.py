"""Makes the task's calls on the original, to learn the schema of each op."""

import inspect
import itertools
from collections.abc import Callable
from functools import reduce
from types import ModuleType
from typing import Any

import torch

from flopsmith.worker.export.carried.arguments import tensors_of
from flopsmith.worker.export.carried.cases import Call, Case
from flopsmith.worker.export.carried.weights import settings_of, weight_names, weights_of
from flopsmith.worker.export.outlines import (
    NoOperator,
    form_of,
    named_inputs,
    outline,
    outline_parameter,
)
from flopsmith.worker.export.stage import Stage
from flopsmith.worker.export.watching import watch_winner
from flopsmith.worker.tensors import raw_bytes
from flopsmith.worker.triton_api.launches import intercepted
from flopsmith.worker.wire import Message

_ANY_ARGUMENTS = inspect.signature(lambda *args: None)


def probe(stage: Stage, start: str, winner: str) -> Message:
    task = stage.task
    facts = {
        "module": getattr(task, "MODULE", None),
        "is_described": not callable(task.reference),
        "is_pytorch": bool(getattr(task, "LIBRARY_CALLS", False)),
        "tf32": stage.tf32,
        **watch_winner(stage, stage.load("winner", winner, as_the_users=True)),
    }
    functions = _Functions(stage, stage.load("start", start, as_the_users=True))
    try:
        for shapes in ("CHECK", "BENCH"):
            for index, shape in enumerate(getattr(task, shapes)):
                functions.add(shapes, index, shape)
    except NoOperator as error:
        return facts | {"no_operator": str(error)}
    return facts | {"functions": list(functions.found.values()), "left_out": functions.left_out}


class _Functions:
    def __init__(self, stage: Stage, original: ModuleType) -> None:
        self._stage, self._original = stage, original
        self._reference = stage.task.reference if callable(stage.task.reference) else None
        self.found: dict[str, Message] = {}
        self.left_out: list[str] = []

    def add(self, shapes: str, index: int, shape: Message) -> None:
        """A BENCH call is too large for the interpreter, and joins the op of a CHECK call."""
        runs = shapes == "CHECK" or self._stage.device == "cuda"
        device = self._stage.device if runs else "meta"
        with self._stage.surroundings(device), torch.no_grad():
            case = Case(self._stage.task, shape, device)
            if case.grid is not None:
                raise NoOperator(f"`{case.function}` is a raw kernel, whose caller picks its grid")
            target = self._reference or reduce(getattr, case.function.split("."), self._original)
            call = case.bind(target)
            function = self._function(case, call)
            arguments = self._arguments(case, call)
            record = {"shapes": shapes, "index": index, "arguments": outline(arguments)}
            form = repr(form_of(arguments))
            alike = [each for each in function["operators"] if each["form"] == form]
            if runs:
                self._operator(function, form, case, call, arguments)["calls"].append(record)
            elif alike and alike[0]["can_fall_back"]:
                alike[0]["calls"].append(record)
            else:
                self.left_out.append(f"{shapes}[{index}]")

    def _function(self, case: Case, call: Call) -> Message:
        parameters = self._signature(case, call).parameters.values()
        new = {"name": case.function, "inits": [], "positional": 0, "keywords": [], "operators": []}
        function = self.found.setdefault(case.function, new)
        function["parameters"] = [outline_parameter(each) for each in parameters]
        function["positional"] = max(function["positional"], len(call.args))
        function["keywords"] = list(dict.fromkeys([*function["keywords"], *call.kwargs]))
        if case.init is not None:
            init = outline((tuple(case.init["args"]), case.init["kwargs"]))
            function["inits"] += [init] * (init not in function["inits"])
        return function

    def _signature(self, case: Case, call: Call) -> inspect.Signature:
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

    def _arguments(self, case: Case, call: Call) -> Message:
        bound = self._signature(case, call).bind(*call.args, **call.kwargs)
        bound.apply_defaults()
        arguments = dict(bound.arguments)
        if isinstance(model := call.function, torch.nn.Module):
            settings = settings_of(type(model), case.init["args"], case.init["kwargs"])
            arguments |= {"settings_": settings, "weights_": weights_of(model, weight_names(model))}
        if not tensors_of(arguments):
            raise NoOperator(f"`{case.function}` takes no tensor")
        return arguments

    def _operator(
        self, function: Message, form: str, case: Case, call: Call, arguments: Message
    ) -> Message:
        inputs = list(named_inputs(arguments))
        tensors = {at: e for at, (_, _, e) in enumerate(inputs) if isinstance(e, torch.Tensor)}
        before = {at: (each._version, raw_bytes(each).clone()) for at, each in tensors.items()}
        result = call()
        mutated = [
            at
            for at, (version, data) in before.items()
            if tensors[at]._version != version or not torch.equal(data, raw_bytes(tensors[at]))
        ]
        outputs = itertools.count()

        def returned(tensor: torch.Tensor) -> Message:
            at = next((at for at in mutated if tensors[at] is tensor), None)
            kind, value = ("output", next(outputs)) if at is None else ("argument", at)
            return {"kind": kind, "value": value}

        returns = outline(result, returned)
        for known in function["operators"]:
            if (known["form"], known["returns"]) == (form, returns):
                known["mutated"] = sorted({*known["mutated"], *mutated})
                return dict(known)
        operator = {
            "form": form,
            "inputs": [(name, kind) for name, kind, _ in inputs],
            "mutated": mutated,
            "returns": returns,
            "outputs": next(outputs),
            "gradients": self._gradients(case, call),
            "can_fall_back": all(kind == "torch.Tensor" for _, kind, _ in named_inputs(result)),
            "calls": [],
        }
        function["operators"].append(operator)
        return operator

    def _gradients(self, case: Case, call: Call) -> str:
        is_pytorch = self._reference or getattr(self._stage.task, "LIBRARY_CALLS", False)
        target = type(call.function) if case.init is not None else call.function
        unseen_by_autograd: list[bool] = []

        def note(launch: Callable[[], Any]) -> Any:
            unseen_by_autograd.append(torch.is_grad_enabled())
            return launch()

        try:
            with intercepted(self._stage.device == "cuda", note, lambda benchmark: benchmark()):
                case.bind(target, learns=True).gradients()
        except Exception as error:
            # A backward of the user's that fails here may work elsewhere, and raises if not.
            if isinstance(error, NotImplementedError) or self._reference:
                return "none"
        if unseen_by_autograd and all(unseen_by_autograd):
            return "none"
        return "reference" if is_pytorch else "original"
