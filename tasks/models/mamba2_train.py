"""A Mamba-2 with random weights, in plain PyTorch: forward, loss and backward."""

import torch
import transformers

SIZES = {
    "vocab_size": 32000,
    "hidden_size": 768,
    "num_heads": 24,
    "head_dim": 64,
    "n_groups": 1,
    "state_size": 128,
    "chunk_size": 64,
    "num_hidden_layers": 4,
}
BATCH, LENGTH = 1, 2048


def build():
    config = transformers.Mamba2Config(**SIZES)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = torch.randint(config.vocab_size, (BATCH, LENGTH))
    return model.train(), tokens


def step(model, tokens):
    model.zero_grad()
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    return loss.detach()
