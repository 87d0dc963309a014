"""Adds the functions that guards call to the user's file."""

from collections.abc import Set

from flopsmith.export.linker import carried
from flopsmith.export.merge import indented_like
from flopsmith.export.renaming import rename_globals
from flopsmith.export.statements import (
    File,
    Statement,
    bound_by,
    reached,
    unused_name,
    used_by,
)


class GuardHelpers:
    def __init__(self, model: str, body: list[Statement], taken: Set[str]) -> None:
        """They are indented like `model`. An earlier patch may have put them into `body`."""
        self._source = indented_like(model, carried("autograd_guard"))
        self.names = {s.name: f"_{s.name}" for s in File.of(self._source).body if s.name}
        known = {statement.meaning for statement in body}
        if any(s.name in taken and s.meaning not in known for s in self._definitions()):
            self.names = {name: unused_name(f"_{name}", set(taken)) for name in self.names}

    def added_to(self, body: list[Statement]) -> list[Statement]:
        """Those that it lacks go below its imports."""
        lacking = used_by(body) - bound_by(body)
        added = [s for s in reached(self._definitions(), lacking) if s.name not in bound_by(body)]
        top = next((at for at, s in enumerate(body) if not (s.is_import or s.is_docstring)), 0)
        imports_torch = any(s.imports.get("torch") == "torch" for s in body[:top])
        if not imports_torch and "torch" in lacking | used_by(added):
            added.insert(0, Statement("import torch\n"))
        if not added:
            return body
        return [
            *body[:top],
            *added,
            Statement("\n\n" + body[top].text.lstrip("\n")),
            *body[top + 1 :],
        ]

    def _definitions(self) -> list[Statement]:
        return [s for s in File.of(rename_globals(self._source, self.names)).body if s.name]
