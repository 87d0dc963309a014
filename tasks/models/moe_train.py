"""Two layers of Qwen3-30B-A3B with random weights: forward, loss and backward."""

import torch
import transformers

SIZES = {
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
}
BATCH, LENGTH = 4, 2048


def build():
    config = transformers.Qwen3MoeConfig(**SIZES)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation="grouped_mm"
        )
        tokens = torch.randint(config.vocab_size, (BATCH, LENGTH))
    return model.train(), tokens


def step(model, tokens):
    model.zero_grad()
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    return loss.detach()
