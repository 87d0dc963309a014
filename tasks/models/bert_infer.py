"""BERT-base with random weights: inference on 8 sequences of 128 tokens."""

import torch
import transformers

SIZES = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
}
BATCH, LENGTH = 8, 128


def build():
    config = transformers.BertConfig(**SIZES)
    with torch.device("cuda"):
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
        tokens = torch.randint(config.vocab_size, (BATCH, LENGTH))
    return model.eval(), tokens


@torch.no_grad()
def step(model, tokens):
    return model(tokens).last_hidden_state
