"""Six layers of Qwen3-30B-A3B with random weights: one token, from a half-full static cache."""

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
    "num_hidden_layers": 6,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
}
CACHE, FILLED, STEPS = 1024, 512, 32


def build():
    config = transformers.Qwen3MoeConfig(**SIZES)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation="batched_mm"
        )
        tokens = torch.randint(config.vocab_size, (1, CACHE))
    cache = transformers.StaticCache(config=config, max_cache_len=CACHE)
    with torch.no_grad():
        for prompt in tokens[:, :FILLED].split(64, dim=1):
            model.eval()(prompt, past_key_values=cache, logits_to_keep=1)
    return model, cache, tokens


@torch.no_grad()
def step(model, cache, tokens):
    lengths = [layer.cumulative_length for layer in cache.layers]
    logits = model(tokens[:, lengths[0].view(1)], past_key_values=cache).logits
    # The cache stops growing, so that it is half full however often the step is timed.
    torch._foreach_clamp_max_(lengths, FILLED + STEPS)
    return logits
