import triton
import triton.language as tl


@triton.jit
def row_norm(x_ptr, out_ptr, cols, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, cols, BLOCK):
        offs = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * cols + offs, mask=offs < cols, other=0.0).to(tl.float32)
        squares += x * x
    tl.store(out_ptr + row, tl.sqrt(tl.sum(squares, 0)))


def run(x):
    x = x.contiguous()
    out = x.new_empty(x.shape[:-1])
    row_norm[(out.numel(),)](x, out, x.shape[-1], BLOCK=2048)
    return out
