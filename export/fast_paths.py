"""Makes the winner a fast path, and keeps the user's code for every call that was not judged.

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
from flopsmith.export.guards import (
    GuardCondition,
    GuardHelpers,
    GuardSite,
    InDomain,
    InsideCheckedCall,
    PatchPlan,
    guard_code,
)
from flopsmith.export.merge import like_the_original
from flopsmith.export.parts import (
    Part,
    has_members,
    is_autograd_function,
    members_of,
    names_of,
    needed_by,
    with_members,
)
from flopsmith.pysource.parsing import is_kernel, name_of
from flopsmith.pysource.renaming import rename_globals, unused_name
from flopsmith.pysource.statements import (
    File,
    Statement,
    indented_like,
    meanings,
    names_bound,
    reached,
)

_REGISTERS = re.compile(r"\b(custom_op|triton_op|library\.\w+|register_(fake|autograd|kernel))\b")


@dataclass(frozen=True)
class GuardedFile:
    text: str
    left_out: set[str]
    """What the winner changed, although no judged call can reach it."""
    has_guard: bool


def add_fast_paths(
    before: str, after: str, functions: Set[str], plan: PatchPlan, is_library: bool
) -> GuardedFile:
    """The patched file. `after` is the winner in the user's text, as `merge` gives it.

    Other files may import any name of a library.
    """
    return _FastPaths(before, after, functions, plan, is_library).result()


class _FastPaths:
    """Making one decides the gates, their guards and the parts that exist twice."""

    def __init__(
        self, before: str, after: str, functions: Set[str], plan: PatchPlan, is_library: bool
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
        """The classes whose members are parts."""
        objects = names_bound(statement for statement in (*old, *new) if not statement.is_import)
        self._parts_of = {statement: self._parts(statement, objects) for statement in new}
        self._old = [part for statement in old for part in self._parts(statement, objects)]
        self._new = [part for parts in self._parts_of.values() for part in parts]
        self._old_meanings = meanings(part.statement for part in self._old)
        self._taken = {name for part in (*self._old, *self._new) for name in part.names | part.uses}
        self._helpers = GuardHelpers(before, new, self._taken)
        self._gates = [part for part in self._new if self._is_gate(part)]
        self._guards = self._guards_of_gates()
        self._guarded_classes = {gate.owner for gate in self._guards} - {None}
        self._constructors = dict(self._find_constructors())
        self._fast = self._needed(self._fast_roots(), self._new)
        self._doubled = self._stale_names() & self._names_still_needed()
        self._renames = {
            name: unused_name(f"{name}_FAST" if name.isupper() else f"{name}_fast", self._taken)
            for name in self._doubled & names_of(self._fast)
        }
        self._marker = self._find_marker()
        self._restored: set[Part] = set()
        self._has_guard = False

    def result(self) -> GuardedFile:
        body: list[Statement] = []
        for statement, parts in self._parts_of.items():
            written = [new for part in parts for new in self._parts_for(part)]
            if statement.name and statement.name in self._opened:
                is_guarded = statement.name in self._guarded_classes
                head = self._old_classes[statement.name] if is_guarded else statement
                body.append(with_members(head, written))
            else:
                body += [part.statement for part in written]
        text = File(self._new_file.header, self._helpers.added_to(body), self._new_file.footer).text
        left_out = (self._changed_names() & self._doubled) - self._renames.keys()
        return GuardedFile(text, {name.lstrip(".") for name in left_out}, self._has_guard)

    # ---- Which parts there are, and who needs them ----

    def _parts(self, statement: Statement, objects: Set[str]) -> list[Part]:
        is_opened = statement.name in self._opened
        return members_of(statement, objects) if is_opened else [Part(statement, objects)]

    def _is_gate(self, part: Part) -> bool:
        name = part.statement.name or ""
        if part.owner:
            is_method = isinstance(part.statement.node, ast.FunctionDef)
            return is_method and (name in self._methods or name == "__init__")
        return bool(part.names & self._heads and not part.statement.is_import) or _registers(part)

    def _original_of(self, gate: Part) -> Part | None:
        alike = [p for p in self._old if (p.owner, p.names) == (gate.owner, gate.names)]
        return alike[-1] if alike else None

    def _needed(self, roots: Iterable[Part], parts: list[Part]) -> set[Part]:
        """What the roots use of `parts`. A gate serves both versions, so the search ends there."""
        return needed_by(roots, [part for part in parts if not self._is_gate(part)])

    def _fast_roots(self) -> list[Part]:
        """The gates, and what the winner runs on import, such as `triton.set_allocator`."""
        effects = [part for part in self._new if not part.names and self._is_new(part)]
        return [*self._gates, *effects]

    def _is_new(self, part: Part) -> bool:
        return part.statement.meaning not in self._old_meanings

    def _changed_names(self) -> set[str]:
        """The original's names, other than gates, that the winner defines otherwise."""

        def definitions(parts: list[Part], name: str) -> list[object]:
            found = [p.meaning_of(name) for p in parts if name in p.names and not self._is_gate(p)]
            return list(dict.fromkeys(found))

        names = names_of(self._old) - {"*"}
        return {n for n in names if definitions(self._old, n) != definitions(self._new, n) != []}

    def _stale_names(self) -> set[str]:
        """The original's names that the winner changed, or whose parts use any such name."""
        stale, known = self._changed_names(), names_of(self._old)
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
        """What the original bodies behind guards need, and the code that the judge did not call."""
        was_judged = self._needed(filter(self._is_gate, self._old), self._old)
        present, fast = names_of(self._new), names_of(self._fast)
        roots = [original for gate in self._guards if (original := self._original_of(gate))]
        for part in self._old:
            if self._is_gate(part):
                is_root = part.owner in self._guarded_classes
            elif part in was_judged and part.names & fast:
                # Another file may import a helper in plain PyTorch, and differentiate it.
                is_importable = self._is_library and bool(part.statement.name)
                is_root = is_importable and not self._launches(part)
            else:
                is_root = not part.names or bool(part.names & present)
            roots += [part] * is_root
        return names_of(self._needed(roots, self._old))

    def _launches(self, part: Part) -> bool:
        """Whether this part of the original is a Triton kernel, or may launch one."""
        members = needed_by([part], [p for p in self._old if part.owner and p.owner == part.owner])
        names = {name for member in members for name in member.uses}
        statements = [member.statement for member in members] + reached(self._old_file.body, names)
        trees = (statement.tree for statement in statements)
        return any(is_kernel(node) or _is_launch(node) for tree in trees for node in ast.walk(tree))

    # ---- Guards ----

    def _guards_of_gates(self) -> dict[Part, str]:
        """For each gate that needs one, its guard."""
        guards: dict[Part, str] = {}
        callable_gates = [g for g in self._gates if g.names != {".__init__"} and not _registers(g)]
        ops = [
            g for g in self._gates if _registers(g) and _defines_an_op(g) and self._original_of(g)
        ]
        for gate in sorted(callable_gates, key=lambda gate: not self._is_entry(gate)):
            original = self._original_of(gate)
            if self._is_entry(gate):
                conditions = self._conditions_of(gate) if original or gate.owner else []
            else:
                is_needed = guards or not original or not self._launches(original)
                conditions = self._plan.inner if is_needed else []
            if conditions and (guard := guard_code(conditions, self._site(gate, original))):
                guards[gate] = guard
        # An op has its own backward, so only the domain can keep the winner from it.
        for gate in ops if self._plan.has_domain else ():
            own = [c for c in self._conditions_of(gate) if isinstance(c, InDomain)]
            conditions = own if gate.names & self._heads else [InsideCheckedCall()]
            if guard := guard_code(conditions, self._site(gate, self._original_of(gate))):
                guards[gate] = guard
        return guards

    def _find_marker(self) -> str | None:
        """The context in which a judged function lets the gates below it run the winner."""
        inner = (gate for gate in self._guards if not self._is_judged(gate))
        if not (self._plan.has_domain and any(map(self._differs, inner))):
            return None
        for gate in filter(self._is_judged, self._gates):
            if gate.names != {".__init__"} and self._original_of(gate):
                self._guards.setdefault(gate, "True")
        return f"{self._helpers.names['CheckedCall']}()"

    def _is_judged(self, gate: Part) -> bool:
        return gate.owner in self._heads or bool(gate.names & self._heads)

    def _differs(self, gate: Part) -> bool:
        original = self._original_of(gate)
        return not original or original.statement.meaning != self._as_fast(gate).statement.meaning

    def _is_entry(self, gate: Part) -> bool:
        """Whether the judge called this gate itself, and not through another."""
        return gate.owner is None or gate.owner in self._heads

    def _conditions_of(self, gate: Part) -> Sequence[GuardCondition]:
        heads = {gate.owner} if gate.owner else gate.names
        found = [
            condition
            for function, conditions in self._plan.guards.items()
            if function.partition(".")[0] in heads
            for condition in conditions
        ]
        return [condition for at, condition in enumerate(found) if condition not in found[:at]]

    def _site(self, gate: Part, original: Part | None) -> GuardSite:
        called = needed_by([original] if original else [], self._old)
        read = {name for part in called for name in part.uses} | {gate.owner, *gate.names}
        holders = sorted(self._plan.tensor_holders & read)
        if gate.owner is None:
            assert original
            if not branches.can_share_a_body(original.statement, gate.statement):
                behind = branches.parameters_behind(original.statement, self._old_file.body)
                return GuardSite(None, holders, self._helpers.names, forwards_to=behind)
        signature = (original or gate).statement
        receiver, parameters = branches.parameters_of(signature, is_method=bool(gate.owner))
        holders = [name for name in holders if name not in {p.name for p in parameters}]
        methods = [
            str(part.statement.name)
            for part in self._old
            if receiver and part.owner == gate.owner and part in called
            if not self._is_gate(part) and _is_plain_method(part)
        ]
        method, helpers = gate.owner and gate.statement.name, self._helpers.names
        return GuardSite(parameters, holders, helpers, receiver, gate.owner, methods, method)

    def _find_constructors(self) -> Iterator[tuple[str, Constructor]]:
        new_classes = {s.name for s in self._new_file.body if s.name and has_members(s)}
        new_classes -= self._old_classes.keys()
        for gate in self._gates:
            owner, original = gate.owner or "", self._original_of(gate)
            if gate.names == {".__init__"} and owner in self._guarded_classes and original:
                weights = self._plan.renamed_weights.get(owner, {})
                new = like_the_original(original.statement, gate.statement, is_public=True)
                yield owner, Constructor(original.statement, new, weights, new_classes)

    def _is_rewired(self, part: Part) -> bool:
        """Whether it reads an attribute that the original's `__init__` builds otherwise."""
        constructor = self._constructors.get(part.owner or "")
        return constructor is not None and any(f".{n}" in part.uses for n in constructor.rewires)

    # ---- The text ----

    def _parts_for(self, part: Part) -> list[Part]:
        """What stands in the patched file where the winner has this part."""
        if self._is_gate(part):
            return self._parts_for_gate(part)
        if not part.names & self._doubled:
            return [self._as_fast(part) if self._is_new(part) or part in self._fast else part]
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
        """A part of the winner, using the winner's copy of whatever exists twice."""
        if part.owner in self._constructors:
            part = part.with_text(self._constructors[part.owner].rewired(part.text))
        if self._plan.refuses_double_backward and is_autograd_function(part.statement):
            part = part.with_text(branches.refusing_double_backward(part.statement).text)
        return part.renamed(self._renames)

    def _parts_for_gate(self, gate: Part) -> list[Part]:
        original = self._original_of(gate)
        if gate.names == {".__init__"} and gate.owner in self._constructors:
            assert original
            winner = self._constructors[gate.owner].winner
            renamed = gate.with_text(winner.text).renamed(self._renames).statement
            return [original.with_text(self._constructors[gate.owner].merged(renamed).text)]
        fast, guard = self._as_fast(gate), self._guards.get(gate)
        if guard is None:
            return [fast]
        marker = self._marker if self._is_judged(gate) else None
        if original and not (marker or self._differs(gate)):
            return [original]
        self._has_guard = True
        own = original.statement if original else branches.inherited(fast.statement)
        if gate.owner:
            winner = like_the_original(own, fast.statement, is_public=True)
            return [gate.with_text(branches.with_branch(own, winner, guard, marker).text)]
        assert original
        if branches.can_share_a_body(own, gate.statement):
            return [gate.with_text(branches.with_branch(own, fast.statement, guard, marker).text)]
        return self._side_by_side(original, fast, guard)

    def _side_by_side(self, original: Part, fast: Part, guard: str) -> list[Part]:
        """Both versions of a gate that cannot be one function, and what chooses between them."""
        name = min(original.names & self._heads)
        old, new = (unused_name(f"{name}_{end}", self._taken) for end in ("original", "fast"))
        others = {other: unused_name(f"{other}_fast", self._taken) for other in fast.names}
        fast = fast.renamed(others | {name: new})
        if is_autograd_function(original.statement):
            return self._guarded_function(original, fast, guard)
        guard = rename_globals(guard, {name: old}).strip()
        if is_kernel(original.statement.node):
            kind = unused_name(f"_{name}_launcher", self._taken)
            chooser = branches.launcher(name, kind, old, new, guard)
        else:
            chooser = branches.dispatcher(name, old, new, guard, self._marker)
        dispatcher = indented_like(self._before, chooser)
        return [original.renamed({name: old}), fast, original.with_text(dispatcher)]

    def _guarded_function(self, original: Part, fast: Part, guard: str) -> list[Part]:
        """An `autograd.Function` that chooses in `apply`, and for training also when compiled."""
        new = str(fast.statement.name)
        guarded = branches.with_guarded_apply(original.statement, new, guard)
        # Inside `forward`, gradients are off, and nothing shows which of them the call needs.
        can_choose = self._helpers.names["needs_autograd"] not in guard
        if self._plan.trains_by_kernels and can_choose:
            stem = f"_{new}"
            if text := branches.with_compiled_choice(guarded, fast.statement, stem):
                helpers = indented_like(self._before, branches.choice_helpers(stem, new, guard))
                added = [
                    original.with_text(one.text) for one in File.of(f"pass\n{helpers}").body[1:]
                ]
                return [original.with_text(text), fast, *added]
        return [original.with_text(guarded.text), fast]


def _registers(part: Part) -> bool:
    """Whether it registers an op. That cannot exist twice, as a copy would replace the first."""
    node = part.statement.node
    nodes = node.decorator_list if isinstance(node, ast.FunctionDef | ast.ClassDef) else [node]
    is_code = not (part.owner or part.statement.is_import or part.statement.is_docstring)
    return is_code and any(_REGISTERS.search(ast.unparse(found)) for found in nodes)


def _defines_an_op(part: Part) -> bool:
    node = part.statement.node
    decorators = node.decorator_list if isinstance(node, ast.FunctionDef) else []
    return any(name_of(decorator) in ("custom_op", "triton_op") for decorator in decorators)


def _is_plain_method(part: Part) -> bool:
    node = part.statement.node
    return isinstance(node, ast.FunctionDef) and all(
        ast.unparse(decorator) != "classmethod" for decorator in node.decorator_list
    )


def _is_launch(node: ast.AST) -> bool:
    match node:
        case ast.Call(func=ast.Subscript(value=ast.Name())):
            return True
    return False
