"""The model of examples/python/moe.py is the one that transformers computes."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import tiny_granite


def test_the_examples_model_generates_the_tokens_of_transformers(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples/python")
    from granite import generate_undivided

    # In bfloat16 the two would round at different places.
    folder, prompt = tiny_granite.write(tmp_path, torch.float32), list(range(40, 60))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    theirs = model.generate(torch.tensor([prompt]), max_new_tokens=30, eos_token_id=None)
    assert generate_undivided(folder, [prompt], 30) == theirs.tolist()
