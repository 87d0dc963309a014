import torch


def run(logits, labels):
    return torch.nn.functional.cross_entropy(logits.float(), labels)
