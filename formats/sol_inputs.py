"""The inputs of a SOL-ExecBench workload, as Python for task.py: drawn, or read from a file."""

import base64
import json
import os
import re
from pathlib import Path, PurePosixPath
from typing import Literal

from pydantic import BaseModel

from flopsmith.protocol.errors import UsageError
from flopsmith.protocol.recording import VALUES_FILE

MAX_STORED_BYTES = 8 * 2**20
_MAX_HEADER_BYTES = 2**20
_WIDE_FLOATS = ("float64", "float32", "float16", "bfloat16")

# Its harness draws by an input's name, and a reference may have no finite result on other values.
_BY_NAME = {
    # Around the ones and zeros that it uses, or a kernel could ignore them.
    r"(.*norm\d*)_weight": "1 + torch.randn({sizes}) / 8",
    r"(.*norm\d*)_bias": "torch.randn({sizes}) / 8",
    r"(x|text|aspect_ratio|drop|attention)_mask": "torch.randint(2, {sizes})",
    r"cos|cos_cached|rope_cos": "torch.randn({sizes}).cos()",
    r"sin|sin_cached|rope_sin": "torch.randn({sizes}).sin()",
    r"(.*_)?(rstd|std|variance|var)\d*": "torch.randn({sizes}).abs() + 0.1",
    r"A_cumsum": "(torch.rand({sizes}) / -10).cumsum(-1)",
    r"A_log": "torch.rand({sizes}) * -4 - 1",
    r"A": "torch.rand({sizes}) * -0.999 - 0.001",
    r"g": "torch.rand({sizes}) * -5",
    r"(attn|attention|routing)_weights": "torch.randn({sizes}).softmax(-1)",
}
_WEIGHT_MATRIX = r"(weight|.*_(weights?|projs?|weight_matrix))\d*"
_BINARY = ("binary", "{0, 1}", "0 or 1", "1.0 for valid", "0.0 for masked")

READ_STORED = f'''
def stored(key, sizes, dtype):
    """A tensor of a workload's safetensors file, which fits that workload's sizes alone."""
    import base64, json, pathlib

    tensors = json.loads(pathlib.Path(__file__).with_name("{VALUES_FILE}").read_text())
    data = list(base64.b64decode(tensors[key]))
    return torch.tensor(data, dtype=torch.uint8).view(dtype).reshape(sizes)

'''


class TensorSpec(BaseModel):
    shape: list[str] | None
    """None for a Python number."""
    dtype: Literal[
        "float64",
        "float32",
        "float16",
        "bfloat16",
        "float8_e4m3fn",
        "float8_e5m2",
        "float4_e2m1",
        "float4_e2m1fn_x2",
        "int64",
        "int32",
        "int16",
        "int8",
        "bool",
    ]
    description: str | None = None

    @property
    def torch_dtype(self) -> str:
        return "float4_e2m1fn_x2" if self.dtype == "float4_e2m1" else self.dtype


class StoredInput(BaseModel):
    type: Literal["safetensors"]
    path: str
    tensor_key: str


def drawn(name: str, spec: TensorSpec, sizes: str, op_type: str | None) -> str:
    """An expression for a random input. `sizes` is one for its shape."""
    dtype = f"torch.{spec.torch_dtype}"
    if spec.dtype.startswith("float4"):  # Its shape counts values, and a byte holds two.
        halved = f"[*{sizes}[:-1], {sizes}[-1] // 2]"
        return f"torch.randint(256, {halved}, dtype=torch.uint8).view({dtype})"
    if spec.dtype in _WIDE_FLOATS:
        values = _floats(name, spec, op_type) if spec.shape else "torch.randn({sizes})"
    elif spec.dtype.startswith("float8"):
        values = "torch.randn({sizes}).clamp(-2, 2)"
    else:
        low, high = {"bool": (0, 2), "int8": (-128, 128)}.get(spec.dtype, (-1024, 1024))
        values = f"torch.randint({low}, {high}, {{sizes}})"
    if spec.shape is None:  # On the CPU, where it has a value even while the tensors have none.
        return values.format(sizes='[], device="cpu"') + f".to({dtype}).item()"
    return f"({values.format(sizes=sizes)}).to({dtype})"


def _floats(name: str, spec: TensorSpec, op_type: str | None) -> str:
    about, axes = (spec.description or "").lower(), spec.shape or []
    is_square = len(axes) > 1 and axes[-1] == axes[-2]
    is_causal = "attention mask" in about and "causal" in about
    if is_square and (is_causal or name in ("attention_mask", "causal_mask")):
        return f"torch.full({{sizes}}, torch.finfo(torch.{spec.dtype}).min).triu(1)"
    if name.endswith("_mask") and any(sign in about for sign in _BINARY):
        return "torch.randint(2, {sizes})"
    for pattern, values in _BY_NAME.items():
        if re.fullmatch(pattern, name):
            return values
    if ("softmax" in about and "output" in about) or (op_type, name) == ("sampling", "probs"):
        return "torch.randn({sizes}).softmax(-1)"
    if len(axes) > 1 and re.fullmatch(_WEIGHT_MATRIX, name):
        return "torch.randn({sizes}) / {sizes}[-1] ** 0.5"
    return "torch.randn({sizes})"


class Blobs:
    """Collects the tensors that workloads name, so that a run needs their files no more."""

    def __init__(self, folder: Path) -> None:
        self.tensors: dict[str, str] = {}
        """In base64."""
        self._roots = [folder, *folder.resolve().parents, Path.cwd()]
        self._roots += map(Path, filter(None, [os.environ.get("FLASHINFER_TRACE_DIR")]))
        self._keys: dict[tuple[str, str], str] = {}
        self._bytes = 0

    def add(self, source: StoredInput) -> str:
        """Returns the tensor's key in `tensors`."""
        if (place := (source.path, source.tensor_key)) not in self._keys:
            self._keys[place] = key = f"stored_{len(self._keys) + 1}"
            self.tensors[key] = base64.b64encode(self._read(source)).decode()
        return self._keys[place]

    def _read(self, source: StoredInput) -> bytes:
        path = self._find(source.path)
        try:
            with path.open("rb") as file:
                length = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(min(length, _MAX_HEADER_BYTES)))
                begin, end = header[source.tensor_key]["data_offsets"]
                if not 0 <= begin <= end <= path.stat().st_size - 8 - length:
                    raise ValueError("it is cut short")
                self._bytes += end - begin
                if self._bytes > MAX_STORED_BYTES:
                    raise UsageError(
                        f"With {source.tensor_key!r} of {path}, the workloads' stored tensors have "
                        f"over {MAX_STORED_BYTES >> 20} MB. Keep fewer workloads."
                    )
                file.seek(8 + length + begin)
                return file.read(end - begin)
        except (ValueError, LookupError, TypeError) as error:
            raise UsageError(
                f"{path} is no safetensors file with the tensor {source.tensor_key!r}."
            ) from error

    def _find(self, name: str) -> Path:
        """As its harness does, this leaves out leading folders that a root already has."""
        parts = PurePosixPath(name).parts
        if ".." not in parts and not name.startswith("/"):
            for root in self._roots:
                for start in range(len(parts)):
                    if (path := root.joinpath(*parts[start:])).is_file():
                        return path
        raise UsageError(
            f"A workload reads {name}, which is not in the problem's folder, a folder above it or "
            "the working one. Download it, or set FLASHINFER_TRACE_DIR to the folder that has it."
        )
