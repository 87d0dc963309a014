"""Writes the exported module and its test file.

Text from users and models reaches the templates only as validated names, or through a filter.
"""

import ast
import hashlib
import inspect
import keyword
import re
import textwrap
import unicodedata
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from flopsmith.export.domain_guard import GuardedParameter, Signature, Stars, domain_tests, literal
from flopsmith.export.linker import (
    Linked,
    Linker,
    link_reference,
    runtime_source,
    with_absolute_imports,
    with_ieee_dots,
    with_launches_through,
    with_plain_arithmetic,
)
from flopsmith.export.outcome import NoModule, VerifiedMachine
from flopsmith.export.prepared import REFRESH
from flopsmith.formats.task import TaskSources
from flopsmith.protocol.domain import Domain
from flopsmith.protocol.export import (
    Formula,
    FunctionSchema,
    OpReport,
    OpSchema,
    ParameterSpec,
    ValueFormula,
    ValueSpec,
)
from flopsmith.pysource.renaming import unused_name
from flopsmith.pysource.statements import File, names_bound, reached

_WIDTH = 100
_ALWAYS = (
    "dispatch",
    "traceable",
    "on_host",
    "skippable",
    "trust_this_machine",
    "Returned",
    "counts_of",
    "compile_all",
)
_FOR_MODULES = ("functional", "settings_of", "weights_named", "weights_of")
"""With `_ALWAYS`, what the module's template names of the export runtime."""
_FIXED_NAMES = ("VERIFIED", "FUNCTIONS", "ORIGINALS", "op", "call_counts", "compile_ahead")
_REGISTERS_AN_OP = re.compile(r"\b(custom_op|triton_op|library\.Library|library\.define)\(")
_NEEDS_A_GPU = re.compile(r"torch\.cuda\.(?!is_available)|\bdriver\b|libdevice|\.warmup\(")
_TEST_IMPORTS = "import contextlib, importlib.util, sys, pytest\nfrom pathlib import Path\n"
_Kind = inspect.Parameter
_STARS: dict[int, Stars] = {_Kind.VAR_POSITIONAL: "*", _Kind.VAR_KEYWORD: "**"}


@dataclass(frozen=True)
class _NamedOp:
    """An op, and what the module calls it, its function, its `ExportedOp` and its inputs."""

    schema: OpSchema
    name: str
    function: str
    variable: str
    inputs: list[str]


class ModuleWriter:
    """Links the export runtime, the winner, the original and the reference into one module."""

    def __init__(self, task: TaskSources, winner: str, report: OpReport, domain: Domain) -> None:
        """Raises `NoModule`."""
        self._name, self._report = identifier(task.name), report
        public = {function.name.partition(".")[0] for function in report.functions}
        parameters = {p.name for function in report.functions for p in function.parameters}
        self._linker = linker = Linker({*public, *parameters, *_FIXED_NAMES}, "import torch")
        wanted = _ALWAYS + _FOR_MODULES * any(function.inits for function in report.functions)
        self._runtime = linker.add(
            runtime_source("op_dispatch", without=("VERIFIED",)), wanted, "_"
        )
        self._domain = domain
        helpers = ["span_of"] * bool(domain.limits)
        self._helpers = linker.add(runtime_source("autograd_guard"), helpers, "_")
        alias = self._name + "_" * keyword.iskeyword(self._name)
        self._alias = linker.new_name(alias) if report.has_reference else None
        precise = winner if report.tf32 else with_ieee_dots(winner)
        self._winner = self._link(precise, public, "_winner", "traceable")
        self._winner_text = with_plain_arithmetic(self._winner.text, self._runtime.names["on_host"])
        self._original = self._link(task.start, public, "_original", "skippable")
        self._reference = link_reference(linker, task.files) if report.has_reference else None
        # The compiler's caches know an op by its name, so other code must have another.
        code = repr((winner, task.start, task.files, report.winner.configs))
        self._digest = hashlib.sha256(code.encode()).hexdigest()[:8]
        self._functions = [self._function(function) for function in report.functions]
        self.ops = [op.name for function in self._functions for op in function["ops"]]

    def source(self, about: list[str], machines: list[VerifiedMachine], is_traceable: bool) -> str:
        """The module's text. `about` are the paragraphs of its docstring."""
        names, chosen = self._winner.names, self._report.winner.configs
        configs = {names.get(kernel, kernel): by_key for kernel, by_key in chosen.items()}
        return render(
            "module",
            about=about,
            imports=self._linker.imports,
            runtime=self._runtime,
            helpers=self._helpers.text,
            machines=[
                machine.model_dump(exclude={"by"})
                | {"configs": configs if "export" in machine.by else {}}
                for machine in machines
            ],
            winner=self._winner_text,
            original=self._original.text,
            reference=self._reference,
            functions=self._functions,
            alias=self._alias,
            is_traceable=is_traceable,
        )

    def _link(self, source: str, public: set[str], suffix: str, wrapper: str) -> Linked:
        """Adds the winner or the original, with its launches going through `wrapper`."""
        defined = names_bound(File.of(source).body)
        entry = {"run"} if "run" in defined else {"ModelNew"}
        source = with_absolute_imports(source, self._report.module)
        wanted = public if public <= defined else public | entry
        linked = self._linker.add(
            source, wanted | {REFRESH}, suffix, marks_all=suffix == "_original"
        )
        if _REGISTERS_AN_OP.search(linked.text):
            reason = "the code registers an op of its own, which a second copy would replace"
            raise NoModule("not_an_op", reason)
        text = with_launches_through(linked.text, self._runtime.names[wrapper])
        return Linked(text, linked.names)

    def _function(self, function: FunctionSchema) -> dict[str, Any]:
        """What the template needs to know of one function."""
        head = function.name.partition(".")[0]
        stem = identifier(self._name if self._report.has_reference else head).lower()
        ops = []
        for number, schema in enumerate(function.ops, start=1):
            base = f"{stem}_{number}" if len(function.ops) > 1 else stem
            op, variable = (self._linker.new_name(f"{base}_{end}") for end in ("op", "operator"))
            name = f"flopsmith::{op}_{self._digest}"
            ops.append(_NamedOp(schema, name, op, variable, _input_names(schema)))
        domain, span_of = self._domain.of(function.name), self._helpers.names.get("span_of", "")
        # `*args` has no defaults, and a call that passes more than was recorded fits no op.
        if any(parameter.kind == _Kind.VAR_POSITIONAL for parameter in function.parameters):
            given = [*range(function.positional), *function.keywords]
            domain = replace(
                domain, conditions=[c for c in domain.conditions if c.argument in given]
            )
        passed = (_passed(p, by_name=p.kind == _Kind.KEYWORD_ONLY) for p in function.parameters)
        return {
            "schema": function,
            "head": head,
            "variable": self._linker.new_name(f"{stem}_versions"),
            "ops": ops,
            "modes": sorted({bool(init.items[2].value) for init in function.inits}),
            "names": [parameter.name for parameter in function.parameters],
            "declaration": _declaration(function),
            "in_domain": " and ".join(domain_tests(domain, _signature(function), span_of)),
            "all": ", ".join(passed),
            "as_judged": _passed_as_judged(function, by_position=head not in self._winner.names),
            "winner": _callable_in(self._winner, function.name),
            "original": _callable_in(self._original, function.name),
        }


def pytest_source(task: TaskSources, winner: str, report: OpReport, is_faster: bool) -> str:
    """The pytest file that checks and times the module without flopsmith."""
    names = {"ModelNew", "reference", "make_inputs"}
    names |= {function.partition(".")[0] for function in report.winner.called}
    files = (text for name, text in task.files.items() if name.endswith(".py"))
    bodies = (reached(File.of(source).body, names) for source in (task.start, winner, *files))
    code = "\n".join(ast.unparse(statement.tree) for body in bodies for statement in body)
    # The export mends the interpreter and stands in for the driver, and this file does neither.
    gpu_only = None
    if _NEEDS_A_GPU.search(code):
        gpu_only = "the code needs a GPU's driver or library"
    elif any("bfloat16" in code_of(call.arguments) for call in report.calls):
        gpu_only = "Triton's interpreter is wrong for bfloat16"
    redirects = "cuda" in code and not gpu_only
    linker = Linker([], _TEST_IMPORTS)
    wanted = [
        "OpChecks",
        "calls_in_range",
        "check_range",
        "time_both",
        *["surround", "Redirect"] * redirects,
    ]
    checks = linker.add(runtime_source("op_checks"), wanted, "_")
    judged_gradients = [call.at for call in report.calls if call.has_gradients]
    return render(
        "test",
        name=identifier(task.name),
        imports=linker.imports.replace("import torch\n", ""),
        checks=checks.text,
        shapes=report.shapes,
        samples=report.samples,
        ranges=report.ranges,
        trained=report.trained,
        with_gradients=list(dict.fromkeys([*report.samples, *judged_gradients])),
        is_faster=is_faster,
        gpu_only=gpu_only,
        redirects=redirects,
    )


def identifier(text: str) -> str:
    """A name for a file, an op and a function."""
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    name = re.sub(r"[^A-Za-z0-9]+", "_", plain).strip("_")[:60]
    # pytest would collect a module called test_*.
    return name if re.match(r"(?!test(_|$))[A-Za-z]", name) else f"kernel_{name}".rstrip("_")


def code_of(spec: ValueSpec) -> str:
    """The expression that stands for an argument or a result in the module's record."""
    items = [code_of(item) for item in spec.items]
    pairs = (f"{key!r}: {item}" for key, item in zip(spec.keys, items, strict=False))
    return {
        "tensor": f"RecordedTensor(torch.{spec.dtype}, {spec.shape}, {spec.strides})",
        "dict": f"{{{', '.join(pairs)}}}",
        "list": f"[{', '.join(items)}]",
        "tuple": f"({', '.join(items)}{',' * (len(items) == 1)})",
        "dtype": f"torch.{spec.dtype}",
        "scalar": literal(spec.value),
        "output": f"Returned({literal(spec.value)})",
        "argument": f"Returned({literal(spec.value)}, is_argument=True)",
    }[spec.kind]


def _layouts(values: list[ValueFormula]) -> str:
    """The expression for an op's inputs or outputs in terms of a range's sizes."""

    def number(formula: Formula | float) -> str:
        if not isinstance(formula, Formula):
            return literal(formula)
        factors = [*[str(formula.factor)] * (formula.factor != 1), *formula.sizes]
        terms = [" * ".join(factors)] * bool(formula.sizes)
        return " + ".join(terms + [str(formula.offset)] * bool(formula.offset or not terms))

    def numbers(formulas: tuple[Formula, ...]) -> str:
        return f"({', '.join(map(number, formulas))}{',' * (len(formulas) == 1)})"

    parts = (
        f"(torch.{value.dtype}, {numbers(value.shape)}, {numbers(value.strides)})"
        if value.number is None
        else number(value.number)
        for value in values
    )
    return f"[{', '.join(parts)}]"


def _callable_in(linked: Linked, name: str) -> str:
    """The expression for a judged function. A file that lacks it has `run` or `ModelNew`."""
    head, dot, rest = name.partition(".")
    if head in linked.names:
        return linked.names[head] + dot + rest
    return linked.names.get("run") or f"{linked.names['ModelNew']}()"


def _declaration(function: FunctionSchema) -> str:
    """Its parameters as the user wrote them, without annotations."""
    kinds = [parameter.kind for parameter in function.parameters]
    parts = [
        _passed(p, by_name=False) + (f"={code_of(p.default)}" if p.default else "")
        for p in function.parameters
    ]
    if _Kind.KEYWORD_ONLY in kinds and _Kind.VAR_POSITIONAL not in kinds:
        parts.insert(kinds.index(_Kind.KEYWORD_ONLY), "*")
    if _Kind.POSITIONAL_ONLY in kinds:
        parts.insert(kinds.count(_Kind.POSITIONAL_ONLY), "/")
    return ", ".join(parts)


def _signature(function: FunctionSchema) -> Signature:
    parameters = [
        GuardedParameter(
            parameter.name,
            at if parameter.kind < _Kind.VAR_POSITIONAL else None,
            stars=_STARS.get(parameter.kind, ""),
        )
        for at, parameter in enumerate(function.parameters)
    ]
    return Signature(parameters, receiver="self" if function.inits else None)


def _passed_as_judged(function: FunctionSchema, by_position: bool) -> str:
    """The arguments that judged calls pass. The others are left to the winner's own defaults."""
    first = [p for p in function.parameters if p.kind <= _Kind.VAR_POSITIONAL]
    first = first[: function.positional]
    rest = [parameter for parameter in function.parameters if parameter not in first]
    named = [p for name in function.keywords for p in rest if p.name == name]
    others = [parameter.name for parameter in rest if parameter.kind == _Kind.VAR_KEYWORD]
    return ", ".join(
        [
            *(_passed(parameter, by_name=False) for parameter in first),
            *(_passed(parameter, by_name=not by_position) for parameter in named),
            *(f"*{name}.values()" if by_position else f"**{name}" for name in others),
        ]
    )


def _passed(parameter: ParameterSpec, by_name: bool) -> str:
    name = parameter.name
    return f"{name}={name}" if by_name else _STARS.get(parameter.kind, "") + name


def _input_names(op: OpSchema) -> list[str]:
    names: list[str] = []
    for name, _ in op.inputs:
        name = name.replace("weights__", "", 1)
        is_fit = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        names.append(unused_name(name if is_fit else f"input_{len(names)}", {*names, "self"}))
    return names


def render(template: str, /, **values: object) -> str:
    return _environment().get_template(f"{template}.py.j2").render(values)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "literal": literal,
        "code": code_of,
        "prose": _prose,
        "layouts": _layouts,
    }
    return environment


def _prose(text: str) -> str:
    """Text for the inside of a docstring, wrapped and escaped."""
    lines = textwrap.wrap(text, _WIDTH - 3, break_long_words=False, break_on_hyphens=False)
    escaped = ("".join(repr(letter)[1:-1] for letter in line) for line in lines)
    return "\n".join(escaped).replace('"', '\\"')
