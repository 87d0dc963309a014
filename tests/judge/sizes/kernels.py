"""Pairs of kernels that differ only in large tensors. `HOW` picks the arithmetic."""

import torch
import triton
import triton.language as tl


@triton.jit
def rows_kernel(X, Y, N, s_row, s_col, HOW: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    wide = row.to(tl.int64)
    steps = columns.to(tl.int64) * s_col
    if HOW == "wide":
        start = wide * s_row
    elif HOW == "narrow":
        start = row * s_row  # narrow
    elif HOW == "late":
        start = (row * s_row).to(tl.int64)  # late
    elif HOW == "narrowed":
        start = (wide * s_row).to(tl.int32)  # narrowed
    elif HOW == "columns":
        start, steps = wide * s_row, columns * s_col  # columns
    x = tl.load(X + start + steps, mask=columns < N)
    tl.store(Y + wide * N + columns, x, mask=columns < N)


def rows(x, how):
    if how == "by_size":
        how = "wide" if x.numel() >= 2**31 or not x.is_contiguous() else "narrow"
    elif how == "by_wrong_size":
        how = "wide" if x.numel() >= 2**32 else "narrow"
    elif how == "in_chunks":
        return [rows(part, "narrow") for part in x.contiguous().split(2**30 // x.shape[1] + 1)]
    elif how == "short_rows":
        assert x.shape[1] <= 8192
        how = "wide"
    elif how == "needs_values":
        how = "narrow" if x.max().item() > 0 else "wide"
    y = torch.empty(x.shape, device=x.device)
    rows_kernel[(len(x),)](x, y, x.shape[1], *x.stride(), how, triton.next_power_of_2(x.shape[1]))
    return y


@triton.jit
def column_sum_kernel(X, Y, M, N, HOW: tl.constexpr):
    columns = tl.program_id(0).to(tl.int64) * 16 + tl.arange(0, 16)
    total, offset, pointers = tl.zeros([16], tl.float32), 0, X + columns
    for row in range(M):
        if HOW == "wide":
            total += tl.load(pointers, mask=columns < N)
        elif HOW == "counter":
            total += tl.load(X + columns + row * N, mask=columns < N)  # counter
        else:
            total += tl.load(X + columns + offset, mask=columns < N)  # carried
        pointers += N
        offset += N
    tl.store(Y + columns, total, mask=columns < N)


def column_sum(x, how):
    y = x.new_empty(x.shape[1])
    column_sum_kernel[(triton.cdiv(x.shape[1], 16),)](x.contiguous(), y, *x.shape, how)
    return y


@triton.jit
def gather_kernel(T, Index, Y, N, HOW: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    index = tl.load(Index + row)
    if index >= 0:
        if HOW == "wide":
            start = index.to(tl.int64) * N
        elif HOW == "and_back":
            start = index.to(tl.int32).to(tl.int64) * N
        elif HOW == "paged":
            start = (index // 16).to(tl.int32) * (16 * N) + (index % 16) * N  # paged
        else:
            start = index.to(tl.int32) * N  # index
        x = tl.load(T + start + columns, mask=columns < N)
        tl.store(Y + row * N + columns, x, mask=columns < N)


def gather(x, how):
    index = torch.empty(8, dtype=torch.int64, device=x.device)
    y, n = x.new_empty(8, x.shape[1]), x.shape[1]
    gather_kernel[(8,)](x.contiguous(), index, y, n, how, triton.next_power_of_2(n))
    return y


@triton.jit
def label_kernel(X, Labels, Y, N, HOW: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    label = tl.load(Labels + row)
    if HOW != "wide":
        label = label.to(tl.int32)
    tl.store(Y + row, tl.load(X + row * N + label))


def label(x, how):
    labels, y = torch.empty(len(x), dtype=torch.int64, device=x.device), x.new_empty(len(x))
    label_kernel[(len(x),)](x.contiguous(), labels, y, x.shape[1], how)
    return y


@triton.jit
def tiles_kernel(X, Y, M, N, HOW: tl.constexpr, ROWS: tl.constexpr):
    if HOW == "wide":
        across = tl.cdiv(N, 64)
        row = tl.program_id(0) // across
        tile = tl.program_id(0) - row * across
    else:
        tile, row = tl.program_id(0), tl.program_id(1)
    rows = row.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tile.to(tl.int64) * 64 + tl.arange(0, 64)[None, :]
    inside = (rows < M) & (columns < N)
    tl.store(Y + rows * N + columns, tl.load(X + rows * N + columns, mask=inside), mask=inside)


def tiles(x, how):
    x, y, height = x.contiguous(), x.new_empty(x.shape), 128 if how == "tall_tiles" else 1
    across, down = triton.cdiv(x.shape[1], 64), triton.cdiv(len(x), height)
    grid = (across * down,) if how == "wide" else (across, down)
    tiles_kernel[grid](x, y, *x.shape, how, height)  # launch
    return y


@triton.autotune([triton.Config({"BLOCK": size}) for size in (1024, 256)], key=[])
@triton.jit
def outer_kernel(A, B, Y, N, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    product = tl.load(A + row) * tl.load(B + columns, mask=columns < N)
    tl.store(Y + row * N + columns, product, mask=columns < N)


def outer(a, b):
    y = a.new_empty(len(a), len(b))
    outer_kernel[lambda meta: (len(a), triton.cdiv(len(b), meta["BLOCK"]))](a, b, y, len(b))
    return y


def two_paths(x, how):
    return tiles(x.T, how) if len(x) > 100 else rows(x, "wide")


def projected(x, weight):
    return outer(x.new_empty(len(x)), weight.new_empty(len(weight)))
