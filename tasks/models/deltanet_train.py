"""Two gated delta-net layers of Qwen3-Next, in plain PyTorch: forward, loss and backward."""

import torch
import transformers

SIZES = {
    "vocab_size": 32000,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "linear_attention"],
    "mlp_only_layers": [0, 1],
}
BATCH, LENGTH = 1, 2048


def build():
    config = transformers.Qwen3NextConfig(**SIZES)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = torch.randint(config.vocab_size, (BATCH, LENGTH))
    return model.train(), tokens


def step(model, tokens):
    model.zero_grad()
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    return loss.detach()
