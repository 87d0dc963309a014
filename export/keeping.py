"""Keeps the user's own code for every call that the winner was not judged on.

A gate is where calls come in: a judged function, or the `forward` of a class that it uses. It has
one name, and a guard chooses between its two bodies. Any other part that the winner changed, and
that the original or unjudged code still needs, exists twice: the winner's copy ends in `_fast`.
"""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass

from flopsmith.export import branches
from flopsmith.export.constructors import Constructor
from flopsmith.export.definitions import like_the_original
from flopsmith.export.guard_helpers import GuardHelpers
from flopsmith.export.guards import Condition, Plan, Site, guard_code
from flopsmith.export.merge import indented_like
from flopsmith.export.parts import (
    Part,
    has_members,
    is_autograd_function,
    members_of,
    needed_by,
    with_members,
)
from flopsmith.export.renaming import rename_globals
from flopsmith.export.statements import (
    File,
    Statement,
    bound_by,
    reached,
    unused_name,
)

_REGISTERS = re.compile(r"\b(custom_op|triton_op|library\.\w+|register_(fake|autograd|kernel))\b")


@dataclass(frozen=True)
class Kept:
    text: str
    left_out: set[str]
    """What the winner changed, although no judged call can reach it."""
    has_guard: bool


def keep_original(
    before: str, after: str, functions: Set[str], plan: Plan, is_library: bool
) -> Kept:
    """`after` has the winner in the user's text. Other files may import any name of a library."""
    return _Keeper(before, after, functions, plan, is_library).result()


class _Keeper:
    def __init__(
        self, before: str, after: str, functions: Set[str], plan: Plan, is_library: bool
    ) -> None:
        self._before, self._plan, self._is_library = before, plan, is_library
        self._old_file, self._new_file = File.of(before), File.of(after)
        old, new = self._old_file.body, self._new_file.body
        self._heads = {function.partition(".")[0] for function in functions}
        self._methods = {"forward", "__call__"} | {
            function.rpartition(".")[2] for function in functions if "." in function
        }
        self._old_classes = {s.name: s for s in old if s.name and has_members(s)}
        judged = reached(new, self._heads)
        self._opened = {s.name for s in judged if has_members(s)} & self._old_classes.keys()
        objects = bound_by(statement for statement in (*old, *new) if not statement.is_import)
        self._old, _ = self._parts(old, objects)
        self._new, self._parts_of = self._parts(new, objects)
        self._taken = {name for part in (*self._old, *self._new) for name in part.names | part.uses}
        self._helpers = GuardHelpers(before, new, self._taken)
        self._gates = [part for part in self._new if self._is_gate(part)]
        self._guards = self._guards_of_gates()
        self._guarded_classes = {gate.owner for gate in self._guards} - {None}
        self._constructors = dict(self._find_constructors())
        self._fast = self._needed(self._fast_roots(), self._new)
        self._doubled = self._stale_names() & self._names_still_needed()
        fast_names = {name for part in self._fast for name in part.names}
        self._renames = {
            name: unused_name(f"{name}_FAST" if name.isupper() else f"{name}_fast", self._taken)
            for name in self._doubled & fast_names
        }
        self._restored: set[Part] = set()
        self._has_guard = False

    def result(self) -> Kept:
        body: list[Statement] = []
        for statement, parts in self._parts_of.items():
            written = [new for part in parts for new in self._written(part)]
            if statement.name and statement.name in self._opened:
                is_guarded = statement.name in self._guarded_classes
                head = self._old_classes[statement.name] if is_guarded else statement
                body.append(with_members(head, written))
            else:
                body += [part.statement for part in written]
        text = File(self._new_file.header, self._helpers.added_to(body), self._new_file.footer).text
        left_out = (self._changed_names() & self._doubled) - self._renames.keys()
        return Kept(text, {name.lstrip(".") for name in left_out}, self._has_guard)

    # ---- Which parts there are, and who needs them ----

    def _parts(
        self, body: list[Statement], objects: Set[str]
    ) -> tuple[list[Part], dict[Statement, list[Part]]]:
        by_statement = {
            s: members_of(s, objects) if s.name in self._opened else [Part(s, objects)]
            for s in body
        }
        return [part for parts in by_statement.values() for part in parts], by_statement

    def _is_gate(self, part: Part) -> bool:
        name = part.statement.name or ""
        if part.owner:
            is_method = isinstance(part.definition, ast.FunctionDef)
            return is_method and (name in self._methods or name == "__init__")
        return bool(part.names & self._heads and not part.statement.is_import) or _registers(part)

    def _twin(self, gate: Part) -> Part | None:
        alike = (p for p in self._old if (p.owner, p.names) == (gate.owner, gate.names))
        return next(reversed(list(alike)), None)

    def _needed(self, roots: Iterable[Part], parts: list[Part]) -> set[Part]:
        return needed_by(roots, [part for part in parts if not self._is_gate(part)])

    def _fast_roots(self) -> list[Part]:
        """The gates, and what the winner runs on import, such as `triton.set_allocator`."""
        known = {part.statement.meaning for part in self._old}
        effects = [p for p in self._new if not p.names and p.statement.meaning not in known]
        return [*self._gates, *effects]

    def _changed_names(self) -> set[str]:
        def meanings(parts: list[Part], name: str) -> list[object]:
            found = [p.meaning_of(name) for p in parts if name in p.names and not self._is_gate(p)]
            return list(dict.fromkeys(found))

        names = {name for part in self._old for name in part.names} - {"*"}
        return {n for n in names if meanings(self._old, n) != meanings(self._new, n) != []}

    def _stale_names(self) -> set[str]:
        """The original's names that mean something else in the winner."""
        stale = self._changed_names()
        known = {name for part in self._old for name in part.names}
        parts = [p for p in self._new if not (self._is_gate(p) or p.statement.is_import)]
        while more := {
            name
            for part in parts
            if (part.uses | part.names) & stale or self._is_rewired(part)
            for name in part.names & known - stale
        }:
            stale |= more
        return stale

    def _names_still_needed(self) -> set[str]:
        """By the original bodies that stay, and by the code that the judge did not call."""
        was_judged = self._needed(filter(self._is_gate, self._old), self._old)
        present, fast = ({n for p in ps for n in p.names} for ps in (self._new, self._fast))
        roots = [twin for gate in self._guards if (twin := self._twin(gate))]
        for part in self._old:
            if self._is_gate(part):
                is_root = part.owner in self._guarded_classes
            elif part in was_judged and part.names & fast:
                # Another file may import a helper in plain PyTorch, and differentiate it.
                is_root = (
                    self._is_library and bool(part.statement.name) and not self._launches(part)
                )
            else:
                is_root = not part.names or bool(part.names & present)
            roots += [part] * is_root
        return {name for part in self._needed(roots, self._old) for name in part.names}

    def _launches(self, part: Part) -> bool:
        """Whether this part of the original is a Triton kernel, or may launch one."""
        members = needed_by([part], [p for p in self._old if part.owner and p.owner == part.owner])
        names = {name for member in members for name in member.uses}
        trees = [
            s.tree for s in (*(m.statement for m in members), *reached(self._old_file.body, names))
        ]
        return any(_is_kernel_or_launch(node) for tree in trees for node in ast.walk(tree))

    # ---- Guards ----

    def _guards_of_gates(self) -> dict[Part, str]:
        """For each gate that needs one, its guard."""
        guards: dict[Part, str] = {}
        callable_gates = [g for g in self._gates if g.names != {".__init__"} and not _registers(g)]
        for gate in sorted(callable_gates, key=lambda gate: not self._is_entry(gate)):
            twin = self._twin(gate)
            if self._is_entry(gate):
                conditions = self._conditions_of(gate) if twin or gate.owner else []
            else:
                is_needed = guards or not twin or not self._launches(twin)
                conditions = self._plan.inner if is_needed else []
            if conditions and (guard := guard_code(conditions, self._site(gate, twin))):
                guards[gate] = guard
        return guards

    def _is_entry(self, gate: Part) -> bool:
        return gate.owner is None or gate.owner in self._heads

    def _conditions_of(self, gate: Part) -> Sequence[Condition]:
        heads = {gate.owner} if gate.owner else gate.names
        found = (c for f, cs in self._plan.guards.items() if f.split(".")[0] in heads for c in cs)
        conditions: list[Condition] = []
        for condition in found:
            conditions += [condition] * (condition not in conditions)
        return conditions

    def _site(self, gate: Part, twin: Part | None) -> Site:
        original = needed_by([twin] if twin else [], self._old)
        read = {name for part in original for name in part.uses} | {gate.owner, *gate.names}
        holders = sorted(self._plan.tensor_holders & read)
        if gate.owner is None:
            assert twin
            if not branches.can_share_a_body(twin.statement, gate.statement):
                return Site(None, holders, self._helpers.names)
        signature = (twin or gate).statement
        receiver, parameters = branches.parameters_of(signature, is_method=bool(gate.owner))
        holders = [name for name in holders if name not in {p.name for p in parameters}]
        methods = [
            str(part.statement.name)
            for part in self._old
            if receiver and part.owner == gate.owner and part in original
            if not self._is_gate(part) and _is_plain_method(part)
        ]
        return Site(parameters, holders, self._helpers.names, receiver, gate.owner or "", methods)

    def _find_constructors(self) -> Iterator[tuple[str, Constructor]]:
        new_classes = {s.name for s in self._new_file.body if s.name and has_members(s)}
        new_classes -= self._old_classes.keys()
        for gate in (gate for gate in self._gates if gate.names == {".__init__"}):
            if gate.owner and gate.owner in self._guarded_classes and (twin := self._twin(gate)):
                weights = self._plan.renamed_weights.get(gate.owner, {})
                new = like_the_original(twin.statement, gate.statement, is_public=True)
                yield gate.owner, Constructor(twin.statement, new, weights, new_classes)

    def _is_rewired(self, part: Part) -> bool:
        constructor = self._constructors.get(part.owner or "")
        return constructor is not None and any(f".{n}" in part.uses for n in constructor.rewires)

    # ---- The text ----

    def _written(self, part: Part) -> list[Part]:
        """What stands in the patched file where the winner has this part."""
        if self._is_gate(part):
            return self._written_gate(part)
        if not part.names & self._doubled:
            is_new = all(part.statement.meaning != old.statement.meaning for old in self._old)
            return [self._as_fast(part) if is_new or part in self._fast else part]
        originals = [
            old
            for old in self._old
            if old.owner == part.owner and old.names & part.names & self._doubled
            if old not in self._restored
        ]
        self._restored.update(originals)
        if part in self._fast or part.statement.is_import:
            return [*originals, self._as_fast(part)]
        return originals or [part] * (not any(old.owner == part.owner for old in self._restored))

    def _as_fast(self, part: Part) -> Part:
        if part.owner in self._constructors:
            part = part.with_text(self._constructors[part.owner].rewired(part.text))
        if self._plan.refuses_double_backward and is_autograd_function(part.statement):
            part = part.with_text(branches.refusing_double_backward(part.statement).text)
        return part.renamed(self._renames)

    def _written_gate(self, gate: Part) -> list[Part]:
        twin = self._twin(gate)
        if gate.names == {".__init__"} and gate.owner in self._constructors:
            assert twin
            merged = self._constructors[gate.owner].merged(lambda text: self._renamed(gate, text))
            return [twin.with_text(merged.text)]
        fast, guard = self._as_fast(gate), self._guards.get(gate)
        if guard is None:
            return [fast]
        if twin and twin.statement.meaning == fast.statement.meaning:
            return [twin]
        self._has_guard = True
        original = twin.statement if twin else branches.inherited(fast.statement)
        if gate.owner:
            winner = like_the_original(original, fast.statement, is_public=True)
            return [gate.with_text(branches.with_branch(original, winner, guard).text)]
        assert twin
        if branches.can_share_a_body(original, gate.statement):
            return [gate.with_text(branches.with_branch(original, fast.statement, guard).text)]
        return self._side_by_side(twin, fast, guard)

    def _renamed(self, beside: Part, text: str) -> str:
        return beside.with_text(text).renamed(self._renames).text

    def _side_by_side(self, original: Part, fast: Part, guard: str) -> list[Part]:
        """For a gate whose two versions cannot be one function."""
        name = min(original.names & self._heads)
        old, new = (unused_name(f"{name}_{end}", self._taken) for end in ("original", "fast"))
        others = {other: unused_name(f"{other}_fast", self._taken) for other in fast.names}
        fast = fast.renamed(others | {name: new})
        if is_autograd_function(original.statement):
            guarded = branches.with_guarded_apply(original.statement, new, guard)
            return [original.with_text(guarded.text), fast]
        guard = rename_globals(guard, {name: old}).strip()
        dispatcher = indented_like(self._before, branches.dispatcher(name, old, new, guard))
        return [original.renamed({name: old}), fast, original.with_text(dispatcher)]


def _registers(part: Part) -> bool:
    """An op's name is global, so a second copy of its code would replace the first."""
    node = part.definition
    nodes = node.decorator_list if isinstance(node, ast.FunctionDef | ast.ClassDef) else [node]
    is_code = not (part.owner or part.statement.is_import or part.statement.is_docstring)
    return is_code and any(_REGISTERS.search(ast.unparse(found)) for found in nodes)


def _is_plain_method(part: Part) -> bool:
    node = part.definition
    return isinstance(node, ast.FunctionDef) and all(
        ast.unparse(decorator) != "classmethod" for decorator in node.decorator_list
    )


def _is_kernel_or_launch(node: ast.AST) -> bool:
    if isinstance(node, ast.FunctionDef):
        return any(
            "jit" in ast.unparse(d) and "torch" not in ast.unparse(d) for d in node.decorator_list
        )
    return (
        isinstance(node, ast.Call)
        and isinstance(node.func, ast.Subscript)
        and isinstance(node.func.value, ast.Name)
    )
