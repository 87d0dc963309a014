import torch


def run(student, teacher):
    own, wanted = student.float().log_softmax(-1), teacher.float().log_softmax(-1)
    return torch.nn.functional.kl_div(own, wanted, reduction="batchmean", log_target=True)
