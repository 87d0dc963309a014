"""Llama-3.2-1B with random weights: one token at batch 1, from a half-full static cache."""

import torch
import transformers

SIZES = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "rms_norm_eps": 1e-05,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
CACHE, FILLED, STEPS = 1024, 512, 32


def build():
    config = transformers.LlamaConfig(**SIZES)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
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
