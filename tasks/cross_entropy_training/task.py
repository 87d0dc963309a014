"""The mean cross-entropy loss of bfloat16 logits, in float32."""

import torch

TIMED_MODE = "training"
LIBRARY_CALLS = True
BENCH = [{"rows": 4096, "classes": 50257}]
CHECK = [
    {"rows": 1, "classes": 5},
    {"rows": 7, "classes": 129},
    {"rows": 3, "classes": 2500},
    {"rows": 2, "classes": 9001},
]


def reference(logits, labels):
    return torch.nn.functional.cross_entropy(logits.float(), labels)


def make_inputs(rows, classes):
    return torch.randn(rows, classes, dtype=torch.bfloat16), torch.randint(classes, (rows,))
