"""Figures as people read them."""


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
