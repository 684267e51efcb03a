"""A tiny random checkpoint with the architecture and layout of granite-3.1-1b-a400m-instruct."""

import json

import torch
from safetensors.torch import save_file

WIDTH, INNER, EXPERTS, LAYERS = 32, 16, 8, 3
LETTERS = [chr(code) for code in range(32, 127)]

CONFIG = {
    "model_type": "granitemoe",
    "attention_multiplier": 0.25,
    "embedding_multiplier": 2.0,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "logits_scaling": 6.0,
    "num_attention_heads": 4,
    "num_experts_per_tok": 3,
    "num_hidden_layers": LAYERS,
    "num_key_value_heads": 2,
    "num_local_experts": EXPERTS,
    "residual_multiplier": 0.22,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1500000.0,
    "tie_word_embeddings": True,
    "vocab_size": len(LETTERS),
}

#: Each letter is a token.
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "decoder": {"type": "Fuse"},
    "model": {"type": "BPE", "vocab": {c: i for i, c in enumerate(LETTERS)}, "merges": []},
}

LAYER = {
    "block_sparse_moe.input_linear": (EXPERTS, 2 * INNER, WIDTH),
    "block_sparse_moe.output_linear": (EXPERTS, WIDTH, INNER),
    "block_sparse_moe.router.layer": (EXPERTS, WIDTH),
    "input_layernorm": (WIDTH,),
    "post_attention_layernorm": (WIDTH,),
    "self_attn.k_proj": (WIDTH // 2, WIDTH),
    "self_attn.o_proj": (WIDTH, WIDTH),
    "self_attn.q_proj": (WIDTH, WIDTH),
    "self_attn.v_proj": (WIDTH // 2, WIDTH),
}


def write(folder, dtype=torch.bfloat16):
    """The weights are large enough for the experts to decide every token."""
    shapes = {"embed_tokens": (len(LETTERS), WIDTH), "norm": (WIDTH,)}
    shapes |= {f"layers.{i}.{name}": shape for i in range(LAYERS) for name, shape in LAYER.items()}
    random = torch.Generator().manual_seed(0)
    tensors = {
        f"model.{name}.weight": (torch.randn(shape, generator=random) * 0.7).to(dtype)
        for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    return folder
