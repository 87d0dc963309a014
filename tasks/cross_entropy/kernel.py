"""One row a program, with a loop each for the maximum and the sum."""

import torch
import triton
import triton.language as tl


@triton.jit
def cross_entropy_kernel(logits_ptr, labels_ptr, loss_ptr, classes, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    logits_ptr += row * classes

    tops = tl.full((BLOCK,), -float("inf"), tl.float32)
    for start in range(0, classes, BLOCK):
        offs = start + tl.arange(0, BLOCK)
        x = tl.load(logits_ptr + offs, mask=offs < classes, other=-float("inf"))
        tops = tl.maximum(tops, x.to(tl.float32))
    top = tl.max(tops, 0)

    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, classes, BLOCK):
        offs = start + tl.arange(0, BLOCK)
        x = tl.load(logits_ptr + offs, mask=offs < classes, other=-float("inf"))
        sums += tl.exp(x.to(tl.float32) - top)

    chosen = tl.load(logits_ptr + tl.load(labels_ptr + row)).to(tl.float32)
    tl.store(loss_ptr + row, tl.log(tl.sum(sums, 0)) + (top - chosen))


def run(logits, labels):
    logits, labels = logits.contiguous(), labels.contiguous()
    rows, classes = logits.shape
    loss = torch.empty(rows, dtype=torch.float32, device=logits.device)
    cross_entropy_kernel[(rows,)](logits, labels, loss, classes, BLOCK=1024)
    return loss
