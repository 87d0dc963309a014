"""Figures and long messages, as people read them."""


def size_text(size: float) -> str:
    return _scaled(size, ("B", "kB", "MB", "GB", "TB"))


def flops_text(flops: float) -> str:
    return _scaled(flops, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"))


def time_text(microseconds: float) -> str:
    return f"{microseconds:,.{1 if microseconds < 100 else 0}f} µs"


def _scaled(amount: float, units: tuple[str, ...]) -> str:
    for unit in units[:-1]:
        if amount < 999.5:
            return f"{amount:.3g} {unit}"
        amount /= 1000
    return f"{amount:,.1f} {units[-1]}"


def shortened(text: str, limit: int) -> str:
    """Keeps both ends, since a compiler's last line is often its most useful."""
    if len(text) <= limit:
        return text
    half = (limit - 7) // 2
    return f"{text[:half]} [...] {text[-half:]}"
