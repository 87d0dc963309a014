"""A small model for `flopsmith scan` and `flopsmith accelerate`. It needs only torch.

Each block mixes every token with the three before it, and gates the result.
"""

import torch
from torch import nn
from torch.nn import functional

SIZES = {"vocabulary": 256, "width": 64, "layers": 3, "batch": 2, "tokens": 64}


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width, eps=1e-6)
        self.project = nn.Linear(width, 2 * width, bias=False)
        self.mix = nn.Conv1d(width, width, kernel_size=4, padding=3, groups=width)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        values, gates = self.project(self.norm(hidden)).chunk(2, dim=-1)
        mixed = self.mix(values.transpose(1, 2))[..., : hidden.shape[1]].transpose(1, 2)
        update: torch.Tensor = self.out(mixed * functional.silu(gates))
        return hidden + update


def build() -> tuple[nn.Module, torch.Tensor]:
    """Returns the model, and then whatever else a step needs."""
    vocabulary, width = SIZES["vocabulary"], SIZES["width"]
    blocks = (Block(width) for _ in range(SIZES["layers"]))
    model = nn.Sequential(nn.Embedding(vocabulary, width), *blocks, nn.Linear(width, vocabulary))
    tokens = torch.randint(vocabulary, (SIZES["batch"], SIZES["tokens"]), device="cuda")
    return model.to("cuda", torch.float16).eval(), tokens


@torch.no_grad()
def step(model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    """One unit of work. Its time is what counts, and its result has to stay right."""
    logits: torch.Tensor = model(tokens)
    return logits
