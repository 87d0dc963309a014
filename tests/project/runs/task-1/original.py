import triton
import triton.language as tl


@triton.jit
def _pick(x_ptr, rows_ptr, y_ptr, cols, scale, RELU: tl.constexpr, BLOCK: tl.constexpr):
    row, offs = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + tl.load(rows_ptr + row) * cols + offs, offs < cols) * scale
    tl.store(y_ptr + row * cols + offs, tl.maximum(x, 0) if RELU else x, offs < cols)


def pick(x, rows, scale, relu=False):
    cols = x.shape[1]
    y = x.new_empty(len(rows), cols)
    _pick[(len(rows),)](x, rows, y, cols, scale, relu, triton.next_power_of_2(cols))
    return y
