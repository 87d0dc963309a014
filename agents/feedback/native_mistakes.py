"""Known mistakes in CUDA and HIP code: how to recognise each, and what to say."""

from flopsmith.agents.feedback.mistakes import GENERAL, Mistake
from flopsmith.protocol.failures import FailureKind

NATIVE_KNOWN = (
    Mistake(
        message=r"(operator|conversion|overloaded|operands|ambiguous).*(__half|bfloat16|bf16)"
        r"|(__half|bfloat16|bf16).*(operator|conversion|ambiguous)",
        kinds=("compile",),
        fix="Convert each 16-bit value with `float(x)`, compute in float, and store `T(result)`. "
        "Keep the template's three `-U` flags.",
        why="PyTorch's build turns off the operators of the 16-bit types, and mixing them with "
        "float is ambiguous.",
    ),
    Mistake(
        message=r"__host__ function.*from a __(device|global)__|__host__ function.*in __(device|g)",
        kinds=("compile",),
        fix="Mark the helper `__host__ __device__`, or compute its value in the launcher and pass "
        "it in.",
        why="A kernel can call only functions that are compiled for the device.",
    ),
    Mistake(
        message=r"__shfl\w*_sync|__syncwarp|mma\.h|wmma|nvcuda|__nv_bfloat|in asm|\bmask must be",
        kinds=("compile",),
        fix="Use `SHUFFLE_XOR` and `bf16` from the template. Put what only NVIDIA has, with its "
        "includes, under `#ifndef __HIP_PLATFORM_AMD__` beside a portable path, and check its "
        "types and shapes against the instruction's.",
        why="hipify renames the runtime's calls, but not lane masks, matrix instructions or PTX.",
    ),
    Mistake(
        message=r"too much shared data|local memory \(\d+\) exceeds",
        kinds=("compile",),
        line=r"__shared__",
        fix="Shrink the tiles or the number of stages, or use `extern __shared__` and raise the "
        "kernel's limit with `cudaFuncSetAttribute`.",
        why="Static shared memory ends at 48 KiB a block on NVIDIA, and all of it at 64 KiB on "
        "most AMD cards.",
    ),
    Mistake(
        message=r"undefined symbol|undefined reference",
        line=r"^\s+launch\(",
        fix='Define the launcher with `extern "C"`, under exactly the name that `launch` is given, '
        "and call nothing from a library other than the CUDA runtime.",
        why="ctypes finds a function by its plain name, which C++ mangles otherwise.",
    ),
    Mistake(
        message=r"invalid (configuration|argument)|too many resources",
        kinds=("runtime",),
        line="<<<",
        fix="Check the launch: no grid axis is 0, y and z are at most 65,535, a block has at most "
        "1,024 threads (fewer with many registers: add `__launch_bounds__`), and dynamic shared "
        "memory over 48 KiB is first allowed with `cudaFuncSetAttribute`.",
        why="The runtime refused the launch, so the kernel never ran.",
    ),
    Mistake(
        message=r"(?i)race reported",
        kinds=("runtime",),
        line=r"__shared__",
        fix="Put `__syncthreads()` between the write and the read that the report names, and "
        "again before the buffer is next written. Every thread of the block must reach it.",
        why="Threads do not run in step, even within a warp, so the result depends on timing.",
    ),
    Mistake(
        message=r"(?i)misaligned",
        kinds=("runtime",),
        line=r"\((const )?(Pack<|float4|uint4|int4)|reinterpret_cast",
        fix="Take the wide path only if each pointer is `aligned` and each row's length is a "
        "multiple of the pack, and declare shared buffers `alignas(16)`. Else use packs of 1.",
        why="A 16-byte access needs an address that is a multiple of 16, which a ragged row or a "
        "slice does not have.",
    ),
    Mistake(
        codes=("out_of_bounds",),
        message=r"illegal (memory|address)|[Mm]emory access fault|out of bounds|Invalid __\w+__",
        kinds=("runtime",),
        fix="Guard every load and store on each axis, the last pack and shared buffers included. "
        "Compute offsets in `int64_t`, and check that `launch`'s arguments match the launcher's "
        "parameters in order and type.",
        why="The grid is rounded up, so the last block reaches past the tensor unless the code "
        "does what Triton's masks did.",
    ),
    Mistake(
        message=r"SIGSEGV|SIGFPE",
        kinds=("runtime",),
        line=r"^\s+launch\(",
        fix="Make `launch`'s arguments match the launcher's parameters one for one, the stream "
        "last. Read no tensor's memory in the launcher, and divide by no size that can be 0.",
        why="The host crashed. ctypes checks no signature, and device pointers are not the host's.",
    ),
    Mistake(
        message=r"KeyError: torch\.",
        kinds=("runtime",),
        line=r"DTYPES\[",
        fix="Pass `DTYPES[...]` only for a floating tensor. Cast an integer tensor's pointer to "
        "its own type in the launcher.",
        why="The template dispatches over fp32, fp16 and bf16.",
    ),
    Mistake(
        codes=("outlives_the_call",),
        line=r"<<<(?!.*stream)",
        fix="Give every launch and memset the launcher's `stream`: `<<<grid, block, 0, stream>>>`.",
        why="Without one, work goes to the default stream, where the caller does not wait for it.",
    ),
)

NATIVE_GENERAL: dict[FailureKind, Mistake] = GENERAL | {
    "syntax": Mistake(
        fix='Check that each `r"""` string is closed and holds no `"""`, then the brackets and '
        "indentation on that line.",
        why=GENERAL["syntax"].why,
    ),
    "compile": Mistake(
        fix="Mend the first error, since later ones often follow from it, and look for the same "
        "mistake elsewhere. Declare a helper before its use, and include no PyTorch header.",
        why="The compiler refused the source, so nothing ran.",
    ),
    "timeout": Mistake(
        line=r"torch/extension\.h|\bwhile\b",
        fix="Make every loop advance, and let all threads of a block reach each `__syncthreads()`. "
        "Keep `no_implicit_headers=True`, and instantiate fewer templates.",
        why="The time limit covers the build, and PyTorch's headers alone take about a minute.",
    ),
    "mismatch": Mistake(
        fix="Compare the kernel with the Triton source, term by term. If all shapes fail, check "
        "the launcher first: a Python float arrives as `double` and an int as `int64_t`. If only "
        "ragged ones do, check the tails and what idle threads add to a reduction. If the error "
        "varies, look for a missing `__syncthreads()`; if it is small, accumulate in float.",
        why="A translation must compute the same function, within the tolerance, for every shape.",
    ),
    "rule": Mistake(
        line=r"\bat::|\btorch::(?!Tensor|empty|zeros)|cublas|cudnn|@triton\.jit",
        fix="Mend what the message names. Do all the work in `__global__` kernels of your own, "
        "built by the template's `load_inline`, and write only to buffers that `forward` "
        "allocated in this call.",
        why="A translation counts only if its own kernels compute the result: Triton, ATen and "
        "the vendor's libraries do not.",
    ),
}
