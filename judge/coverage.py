"""A `Domain` in words, for verdicts, reports and exports."""

from collections.abc import Iterator

from flopsmith.protocol.domain import Condition, Domain, Factor


def coverage(domain: Domain | None) -> list[tuple[str, str]]:
    """At most two labelled lines: what was checked, and which calls run the original."""
    if domain is None:
        return []
    checked = [", ".join(domain.checked)] if domain.checked else []
    lines = {"Checked": checked, "Other calls run the original": list(_outside(domain))}
    return [(label, "; ".join(phrases) + ".") for label, phrases in lines.items() if phrases]


def _outside(domain: Domain) -> Iterator[str]:
    for function in domain.functions:
        own = domain.of(function)
        breaking: dict[str, list[str]] = {}
        for condition in own.conditions:
            name = own.name_of(function, condition.argument)
            breaking.setdefault(_breaks(condition), []).append(f"`{name}`")
        phrases = [f"{_any(names)} {how}" for how, names in breaking.items()]
        spans: dict[int, list[str]] = {}
        for limit in own.limits:
            sizes = [_size(own.name_of(function, f.argument), f) for f in limit.factors]
            if limit.factors[0].kind == "span":
                spans.setdefault(limit.most, []).append(f"`{sizes[0]}`")
            else:
                phrases.append(f"`{' * '.join(sizes)}` is over {limit.most:,}")
        phrases += [f"{_any(names)} spans over {most:,} elements" for most, names in spans.items()]
        for tie in own.equal_sizes:
            one, other = (_size(own.name_of(function, f.argument), f) for f in (tie.one, tie.other))
            phrases.append(f"`{one} != {other}`")
        for pair in own.alike:
            one, other = (own.name_of(function, key) for key in (pair.one, pair.other))
            phrases.append(f"`{one}` and `{other}` differ in {pair.trait}")
        if holders := [f"`{state.argument}`" for state in own.states]:
            phrases.append(f"{_any(holders)} differs from the example's in a class or a setting")
        prefix = (
            f"in `{function}`, " if max(len(domain.parameters), len(domain.functions)) > 1 else ""
        )
        yield f"{prefix}if {', or '.join(phrases)}"


def _breaks(condition: Condition) -> str:
    allowed = condition.allowed
    match condition.feature:
        case "dtype":
            return f"is not {_any(list(map(str, allowed)))}"
        case "rank":
            return f"is not of rank {_any(list(map(str, allowed)))}"
        case "contiguous":
            return "is not contiguous"
        case "nonempty":
            return "is empty"
        case "value":
            return f"is not {_any(list(map(repr, allowed)))}"
    ends = zip(("under", "over"), allowed, strict=True)
    return f"is {_any([f'{side} {end}' for side, end in ends if end is not None])}"


def _size(name: str, factor: Factor) -> str:
    start, stop = factor.start, factor.stop
    if factor.kind != "sizes":
        return name
    if start is None:
        return f"{name}.numel()" if stop is None else f"{name}.shape[:{stop}].numel()"
    return f"{name}.shape[{start}]"


def _any(words: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
