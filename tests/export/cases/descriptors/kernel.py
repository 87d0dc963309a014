import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

TILE = [16, 16]


@triton.jit
def double(x_desc, y_desc):
    corner = [tl.program_id(0) * 16, 0]
    y_desc.store(corner, x_desc.load(corner) * 2)


def run(x):
    y = torch.empty_like(x)
    descriptors = (TensorDescriptor.from_tensor(tensor, TILE) for tensor in (x, y))
    double[(triton.cdiv(len(x), 16),)](*descriptors)
    return y
