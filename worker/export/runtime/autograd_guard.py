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


class CheckedCall:
    """Marks a call that has passed its guard, for the submodules that it reaches."""

    state = threading.local()

    def __enter__(self) -> None:
        self.outer = getattr(self.state, "is_inside", False)
        self.state.is_inside = True

    def __exit__(self, *_: object) -> None:
        self.state.is_inside = self.outer
