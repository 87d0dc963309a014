"""Joins the deltas of a streamed chat completion, including fields that only its server knows."""

from typing import Any

Json = dict[str, Any]

_PROSE = ("content", "arguments", "text", "summary", "thinking", "reasoning", "refusal")
"""Endings of the names of strings that always come in pieces. Others may be repeated whole."""
_LABELS = ("index", "type", "id")


def add_delta(whole: Json, delta: Json) -> None:
    for name, piece in delta.items():
        known = whole.get(name)
        if piece is None:
            continue
        if isinstance(piece, list):
            items = whole[name] = known if isinstance(known, list) else []
            for item in piece:
                _add_item(items, item, name)
        elif isinstance(piece, dict) and isinstance(known, dict):
            add_delta(known, piece)
        elif isinstance(piece, str) and isinstance(known, str):
            if piece != known or name.endswith(_PROSE):
                whole[name] = known + piece
        else:
            whole[name] = piece


def _add_item(items: list[Any], item: Any, name: str) -> None:
    continues = _continues_call if name == "tool_calls" else _continues_block
    if isinstance(item, dict):
        for earlier in reversed(items):
            if isinstance(earlier, dict) and continues(earlier, item):
                add_delta(earlier, item | {"id": None} if earlier.get("id") else item)
                return
    items.append(item)


def _continues_block(block: Json, piece: Json) -> bool:
    has_index = piece.get("index") is not None
    return has_index and all(piece.get(label) in (None, block.get(label)) for label in _LABELS)


def _continues_call(call: Json, piece: Json) -> bool:
    """Gemini gives its calls no index, and some servers give all of theirs index 0."""
    index, id_ = piece.get("index"), piece.get("id")
    if index not in (None, call.get("index")):
        return False
    if not (piece.get("function") or {}).get("name"):
        return index is not None or not id_ or id_ == call.get("id")
    if id_:
        return bool(id_ == call.get("id"))
    # A name with no id begins a call, unless the one at that index is still unfinished.
    arguments = str((call.get("function") or {}).get("arguments"))
    return index is not None and not arguments.endswith("}")
