"""Keeps what a kernel's `prepare` made of some weights, for as long as those stay the same.

It needs only torch, and exports copy it.
"""

import inspect
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from typing import Any

import torch

from flopsmith.worker.tensors import flat, tensors_in


class PreparedWeights:
    """One for each `prepare`. It serves any number of layers, and keeps no weight alive."""

    def __init__(self, prepare: Callable[..., Any]) -> None:
        self.names = list(inspect.signature(prepare).parameters)
        self._prepare = prepare
        self._kept: dict[Any, _Kept] = {}
        self._is_refreshed = False

    def call(self, run: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """`run` on the values of `arguments`, which has the weights under their names."""
        weights = [arguments[name] for name in self.names]
        if not self._may_keep(weights):
            return run(*arguments.values(), prepared=self._made_of(weights))
        result = run(*arguments.values(), prepared=self.of(*weights))
        for weight in weights:  # A launch asks for a pointer, which looks like a write.
            watch_writes(weight)
        return result

    def of(self, *weights: torch.Tensor) -> Any:
        """What `prepare` gives for these weights as they are now. It stays at one address."""
        key = tuple((id(weight.untyped_storage()), *_view_of(weight)) for weight in weights)
        if (kept := self._kept.get(key)) is None:
            kept = self._kept[key] = _Kept(weights, lambda _: self._kept.pop(key, None))
        elif _is_capturing(weights):  # A graph holds only the address, and `refresh` the rest.
            for weight in weights:  # Or watching them again would hide a write from `refresh`.
                _writes_to(weight)
            return kept.value
        self._update(kept, weights)
        return kept.value

    def refresh(self) -> None:
        """Prepares all weights again that have changed.

        A CUDA graph replays no Python, so one that is captured before the first `refresh` holds
        `prepare` itself. A later one does not: call this between a change and the next replay.
        """
        self._is_refreshed = True
        for kept in list(self._kept.values()):
            if weights := kept.weights():
                self._update(kept, weights)

    def _may_keep(self, weights: list[torch.Tensor]) -> bool:
        if torch.compiler.is_compiling() or any(
            type(weight) not in (torch.Tensor, torch.nn.Parameter) or weight.is_meta
            for weight in weights
        ):
            return False
        if not _is_capturing(weights):
            return True
        key = tuple((id(weight.untyped_storage()), *_view_of(weight)) for weight in weights)
        return self._is_refreshed and key in self._kept

    def _made_of(self, weights: Any) -> Any:
        return self._prepare(**dict(zip(self.names, weights, strict=True)))

    def _update(self, kept: "_Kept", weights: Any) -> None:
        if (writes := [_writes_to(weight) for weight in weights]) == kept.writes:
            return
        is_on_gpu = weights[0].untyped_storage().device.type == "cuda"
        stream = torch.cuda.current_stream(weights[0].device) if is_on_gpu else None

        def prepare() -> None:
            with torch.no_grad(), torch.cuda.stream(stream) if stream else nullcontext():
                kept.take(self._made_of(weights), weights)

        if stream:
            # Another thread is outside the memory pool in which `torch.compile` warms a graph up.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(prepare).result()
        else:
            with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
                prepare()
        for weight in weights:
            watch_writes(weight)
        kept.writes = writes


class _Kept:
    def __init__(self, weights: Any, forget: Callable[[Any], Any]) -> None:
        self._storages = [weakref.ref(weight.untyped_storage(), forget) for weight in weights]
        self._views = [_view_of(weight) for weight in weights]
        self.value: Any = None
        self.writes: list[int] | None = None

    def weights(self) -> list[torch.Tensor]:
        found = []
        for reference, (dtype, *view) in zip(self._storages, self._views, strict=True):
            if (storage := reference()) is None:
                return []
            found.append(torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *view))
        return found

    def take(self, made: Any, weights: Any) -> None:
        if self.value is not None:
            for old, new in zip(tensors_in(self.value), tensors_in(made), strict=True):
                flat(old).copy_(flat(new))
            return
        theirs = {weight.untyped_storage() for weight in weights}

        def own(tensor: torch.Tensor) -> torch.Tensor:
            """A view would keep its weight alive for good."""
            if tensor.untyped_storage() not in theirs:
                return tensor
            return flat(tensor).clone().as_strided(tensor.shape, tensor.stride())

        if isinstance(made, dict):
            self.value = {name: own(tensor) for name, tensor in made.items()}
        else:
            self.value = own(made) if isinstance(made, torch.Tensor) else type(made)(map(own, made))


def _view_of(weight: torch.Tensor) -> tuple[Any, ...]:
    return weight.dtype, weight.storage_offset(), weight.shape, weight.stride()


def _is_capturing(weights: Any) -> bool:
    return bool(weights[0].is_cuda and torch.cuda.is_current_stream_capturing())


def _writes_to(weight: torch.Tensor) -> int:
    """A number that grows when the weight's memory may have been written.

    A tensor's version misses writes through `.data`, by a kernel and in inference mode. All of
    them end the storage's copy-on-write state.
    """
    counts = vars(weight.untyped_storage())  # Shared with any other export that watches it.
    if not torch._C._is_cow_tensor(weight):  # type: ignore[attr-defined]
        counts["writes_seen"] = counts.get("writes_seen", 0) + 1
        watch_writes(weight)
    return int(counts.get("writes_seen", 0))


def watch_writes(weight: torch.Tensor) -> None:
    """The clone is dropped at once, so the next write takes the memory back without a copy."""
    with suppress(RuntimeError):  # A mapped file cannot be watched, and so is always prepared.
        torch._lazy_clone(weight.detach())
