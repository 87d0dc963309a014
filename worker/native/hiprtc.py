"""AMD's run-time compiler as a command: `python hiprtc.py LIBRARY FLAG... SOURCE -o OBJECT`.

It needs neither a card nor ROCm's headers, and compiles only sources that include little.
"""

import ctypes
import re
import sys
import tempfile
from pathlib import Path

_BUILT_IN = (
    "hip/hip_runtime.h hip/hip_runtime_api.h hip/hip_fp16.h hip/hip_bfloat16.h "
    "cstdint stdint.h cstddef stddef.h cmath math.h cfloat float.h climits limits.h "
    "algorithm type_traits"
)
_OWN_HEADERS_ONLY = ("--hiprtc-no-builtin-header", "-D__HIPCC_RTC__", "-nogpuinc", "-nostdinc")
_DEVICE_ONLY = re.compile(
    r"#define __HOST_DEVICE__ __device__|__attribute__\(\(device\)\)(?= dim3\(| hip_bfloat16\(\))"
)


def main() -> int:
    library, *flags, source, _, output = sys.argv[1:]
    hiprtc = ctypes.CDLL(library)
    program = ctypes.c_void_p()
    text = f'#include <hip/hip_runtime.h>\n#line 1 "{source}"\n{Path(source).read_text()}'
    hiprtc.hiprtcCreateProgram(ctypes.byref(program), text.encode(), b"source", 0, None, None)
    with tempfile.TemporaryDirectory() as headers:
        Path(headers, "device_side.h").write_text(_device_side(Path(library).parent))
        for name in _BUILT_IN.split():
            Path(headers, name).parent.mkdir(exist_ok=True)
            Path(headers, name).symlink_to(Path(__file__).with_suffix(".h"))
        # PyTorch's and the system's headers clash with the built-in ones.
        kept = [flag for flag in flags if not flag.startswith("-isystem")]
        own = [*_OWN_HEADERS_ONLY, f"-I{headers}"]
        options = [flag.encode() for flag in kept + own]
        array = (ctypes.c_char_p * len(options))(*options)
        failed = hiprtc.hiprtcCompileProgram(program, len(options), array)
    if failed:
        print(_fetch(hiprtc, program, "ProgramLog").decode(errors="replace").rstrip("\0"))
        return 1
    Path(output).write_bytes(_fetch(hiprtc, program, "Code"))
    return 0


def _device_side(folder: Path) -> str:
    """hiprtc's own header, with the types that a launcher makes opened to host code."""
    builtins = ctypes.CDLL(str(min(folder.glob("libhiprtc-builtins.so*"))))
    start = ctypes.addressof(ctypes.c_char.in_dll(builtins, "__hipRTC_header"))
    size = ctypes.c_uint.in_dll(builtins, "__hipRTC_header_size").value
    return _DEVICE_ONLY.sub(r"\g<0> __attribute__((host))", ctypes.string_at(start, size).decode())


def _fetch(hiprtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    hiprtc[f"hiprtcGet{what}Size"](program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    hiprtc[f"hiprtcGet{what}"](program, buffer)
    return buffer.raw


if __name__ == "__main__":
    sys.exit(main())
