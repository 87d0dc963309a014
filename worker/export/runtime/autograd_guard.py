"""What a patch adds to the user's file, to tell which calls need the original.

`torch.compile` traces it.
"""

import threading

import torch


def needs_autograd(*values: object) -> bool:
    """Whether a call that reads these values may be differentiated."""
    if torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return True
    return torch.is_grad_enabled() and may_require_grad(values, depth=12)


def under_autocast() -> bool:
    return torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")


def can_launch_on(value: object) -> bool:
    """PyTorch takes tensors on any device, and a Triton kernel only those on a GPU."""
    import os

    return getattr(value, "is_cuda", True) or os.environ.get("TRITON_INTERPRET") == "1"


def may_require_grad(value: object, depth: int) -> bool:
    if isinstance(value, torch.Tensor):
        return value.requires_grad
    if isinstance(value, torch.nn.Module):
        if torch.compiler.is_compiling() and torch.__version__ < "2.13":
            return True  # That compiler cannot list a module's attributes.
        value = [held for name, held in vars(value).items() if "_hook" not in name]
    elif isinstance(value, dict):
        value = list(value.values())
    if depth and isinstance(value, (list, tuple, set)):
        return any(may_require_grad(item, depth - 1) for item in value)
    # Any other object may hide a tensor, as a closure does.
    return not (value is None or isinstance(value, (int, float, str, torch.dtype, torch.device)))


def weights_except(module: torch.nn.Module, *names: str) -> object:
    weights = [*module.named_parameters(), *module.named_buffers()]
    return [weight for name, weight in weights if name not in names]


def span_of(tensor: torch.Tensor) -> int:
    """The elements from a tensor's first to its last."""
    return 1 + sum([(tensor.size(at) - 1) * tensor.stride(at) for at in range(tensor.dim())])


def kinds_of(value: object) -> tuple[object, object]:
    """What a guard compares of an attribute: exactly, and in general."""
    if isinstance(value, torch.Tensor):
        return (
            f"{value.dtype} {value.dim()}d{'' if value.is_contiguous() else ' strided'}",
            "tensor",
        )
    if value is None or isinstance(value, (bool, str)):
        return value, value
    if isinstance(value, (int, float)):
        return value, "number"
    if isinstance(value, torch.dtype):
        return str(value), str(value)
    is_named = not isinstance(value, torch.nn.Module) and hasattr(value, "__name__")
    name = getattr(value, "__name__") if is_named else type(value).__name__  # noqa: B009
    return (str(value) if hasattr(value, "_value_") else name), name


def values_at(root: object, path: str) -> list[object]:
    """Follows attributes, and with `*` every item. The first step is `root` itself."""
    values = [root]
    for step in path.split(".")[1:]:
        holders = [held for held in values if held is not None]
        if step == "*":
            groups = [list(held.values()) if isinstance(held, dict) else held for held in holders]
            values = [
                item for group in groups if isinstance(group, (list, tuple)) for item in group
            ]
        elif holders and isinstance(holders[0], (list, dict)):
            items = holders[0].items() if isinstance(holders[0], dict) else enumerate(holders[0])
            values = [item for key, item in items if str(key) == step]
        else:
            values = [getattr(held, step, None) for held in holders]
    return values


def is_as_checked(root: object, facts: dict[str, tuple[object, ...]]) -> bool:
    """Whether a module or an argument has the classes, flags and ties that were checked."""
    for path, allowed in facts.items():
        if " is " in path:
            one, other = [values_at(root, side) for side in path.split(" is ")]
            if not (one and other and one[0] is other[0]):
                return False
            continue
        for value in values_at(root, path):
            exact, general = kinds_of(value)
            if exact not in allowed and general not in allowed:
                return False
    return True


class CheckedCall:
    """Marks a call that has passed its guard, for the submodules that it reaches."""

    state = threading.local()

    def __enter__(self) -> None:
        self.outer = getattr(self.state, "is_inside", False)
        self.state.is_inside = True

    def __exit__(self, *_: object) -> None:
        self.state.is_inside = self.outer
