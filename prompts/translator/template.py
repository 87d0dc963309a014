"""y = factor * x."""

import ctypes
import hashlib

import torch
from torch.utils.cpp_extension import load_inline

PRELUDE = r"""
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cstdint>
#ifdef __HIP_PLATFORM_AMD__
#include <hip/hip_bfloat16.h>
using bf16 = hip_bfloat16;
#define SHUFFLE_XOR(value, lanes) __shfl_xor(value, lanes)
#else
#include <cuda_bf16.h>
using bf16 = __nv_bfloat16;
#define SHUFFLE_XOR(value, lanes) __shfl_xor_sync(0xffffffffu, value, lanes)
#endif

// N elements that move in one load or store. The address must be a multiple of its size.
template <typename T, int N>
struct alignas(sizeof(T) * N) Pack { T at[N]; };

__host__ __device__ inline bool aligned(const void* p) { return uintptr_t(p) % 16 == 0; }
__host__ __device__ inline int64_t cdiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Calls `launches` with a value of the element type. Returns the launch error, or null.
template <typename Launches>
const char* dispatch(int64_t dtype, Launches launches) {
  if (dtype == 0) launches(float());
  if (dtype == 1) launches(__half());
  if (dtype == 2) launches(bf16());
  cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}
"""

KERNELS = r"""
template <typename T>
__global__ void scale_kernel(const T* __restrict__ x, T* __restrict__ y, int64_t n, float factor) {
  int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < n) y[i] = T(factor * float(x[i]));
}

extern "C" const char* launch_scale(
    const void* x, void* y, int64_t n, double factor, int64_t dtype, cudaStream_t stream) {
  return dispatch(dtype, [&](auto element) {
    using T = decltype(element);
    scale_kernel<T><<<cdiv(n, 256), 256, 0, stream>>>((const T*)x, (T*)y, n, factor);
  });
}
"""

SOURCE = PRELUDE + KERNELS
LIBRARY = ctypes.CDLL(
    load_inline(
        name="kernels_" + hashlib.sha256(SOURCE.encode()).hexdigest()[:16],
        cpp_sources="",
        cuda_sources=SOURCE,
        extra_cuda_cflags=[
            "-O3",
            "-U__CUDA_NO_HALF_CONVERSIONS__",
            "-U__CUDA_NO_BFLOAT16_CONVERSIONS__",
            "-U__HIP_NO_HALF_CONVERSIONS__",
        ],
        is_python_module=False,
        no_implicit_headers=True,
    )
)
DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


def launch(name, *arguments):
    """Passes a tensor as void*, an int as int64_t, a float as double, and then the stream."""
    devices = {argument.device for argument in arguments if torch.is_tensor(argument)}
    device = devices.pop()
    if devices or device.type != "cuda":
        raise ValueError(f"{name}: all tensors must be on one GPU")
    values = [
        ctypes.c_void_p(argument.data_ptr())
        if torch.is_tensor(argument)
        else (ctypes.c_double if isinstance(argument, float) else ctypes.c_int64)(argument)
        for argument in arguments
    ]
    launcher = getattr(LIBRARY, name)
    launcher.restype = ctypes.c_char_p
    with torch.cuda.device(device):
        error = launcher(*values, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
    if error:
        raise RuntimeError(f"{name}: launch failed: {error.decode()}")


class ModelNew(torch.nn.Module):
    def __init__(self, factor=2.0):
        super().__init__()
        self.factor = float(factor)

    def forward(self, x):
        x = x.contiguous()
        y = torch.empty_like(x)
        if y.numel():
            launch("launch_scale", x, y, x.numel(), self.factor, DTYPES[x.dtype])
        return y
