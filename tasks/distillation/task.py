"""The KL divergence of a student's distribution from its teacher's, as a mean over the rows."""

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


def reference(student, teacher):
    own, wanted = student.float().log_softmax(-1), teacher.float().log_softmax(-1)
    return torch.nn.functional.kl_div(own, wanted, reduction="batchmean", log_target=True)


def make_inputs(rows, classes):
    student = torch.randn(rows, classes, dtype=torch.bfloat16, requires_grad=True)
    return student, torch.randn(rows, classes, dtype=torch.bfloat16)
