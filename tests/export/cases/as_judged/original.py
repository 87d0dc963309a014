"""A module that is judged in training mode, with mask values in its output."""

import torch


class Scores(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(16))
        self.register_buffer("seen", torch.zeros(16))

    def forward(self, x):
        if self.training:
            self.seen += x.detach().mean(0)
            x = x * 2
        return (x * self.gain).masked_fill(torch.ones_like(x).triu(1).bool(), -1e9)
