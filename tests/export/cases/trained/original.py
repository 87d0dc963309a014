"""The task trains `x` and `w`, and never `bias`."""


def affine(x, w, bias):
    return x * x * w + bias
