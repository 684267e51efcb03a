"""The Granite mixture-of-experts model in torch, in two halves: the experts, and all the rest."""

import contextlib
import json
from collections.abc import Callable, Generator, Iterable
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention, silu

Experts = dict[tuple[int, int], Callable[[Tensor], Tensor]]

#: Makes one token. For each layer it yields (rows, experts, weights, layer), and is sent the sums.
Step = Generator[tuple[Tensor, Tensor, Tensor, int], Tensor, None]


def read_config(folder: Path) -> SimpleNamespace:
    config = SimpleNamespace(**json.loads((folder / "config.json").read_text()))
    if config.model_type != "granitemoe":
        raise SystemExit(f"{folder} has a model of type {config.model_type}, not granitemoe")
    return config


def feed_forward(gate_and_up: Tensor, down: Tensor, rows: Tensor) -> Tensor:
    gate, up = linear(rows, gate_and_up).chunk(2, dim=-1)
    return linear(silu(gate) * up, down)


def load_experts(folder: Path, numbers: Iterable[int]) -> Experts:
    """These experts of each layer. The file is mapped, so the others are never read."""
    experts: Experts = {}
    with safe_open(folder / "model.safetensors", framework="pt") as file:
        for number in numbers:
            for layer in range(read_config(folder).num_hidden_layers):
                prefix = f"model.layers.{layer}.block_sparse_moe"
                gate_and_up = file.get_slice(f"{prefix}.input_linear.weight")[number]
                down = file.get_slice(f"{prefix}.output_linear.weight")[number]
                experts[layer, number] = partial(feed_forward, gate_and_up, down)
    return experts


class Text:
    """A sequence's tokens, and for each layer the keys and values of those that have been read."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = list(tokens)
        self.cached = 0
        self.cache: dict[int, Tensor] = {}


class Attention:
    """Embeddings, norms, attention and routers. It loads no expert."""

    def __init__(self, folder: Path) -> None:
        self.config = read_config(folder)
        with safe_open(folder / "model.safetensors", framework="pt") as file:
            self.weights = {
                name.removeprefix("model.").removesuffix(".weight"): file.get_tensor(name)
                for name in file.keys()  # noqa: SIM118
                if not name.endswith("put_linear.weight")
            }

    def step(self, text: Text) -> Step:
        """Appends the likeliest next token. It reads the whole prompt first, then one token."""
        config, words = self.config, self.weights["embed_tokens"]
        x = words[text.tokens[text.cached :]] * config.embedding_multiplier
        for layer in range(config.num_hidden_layers):
            name = f"layers.{layer}"
            attended = self._attend(layer, self._norm(f"{name}.input_layernorm", x), text)
            x = x + attended * config.residual_multiplier
            rows = self._norm(f"{name}.post_attention_layernorm", x)
            scores = linear(rows, self.weights[f"{name}.block_sparse_moe.router.layer"]).float()
            best, experts = scores.topk(config.num_experts_per_tok)
            x = x + (yield rows, experts, best.softmax(-1), layer) * config.residual_multiplier
        logits = linear(self._norm("norm", x[-1]), self.weights.get("lm_head", words))
        text.cached = len(text.tokens)
        text.tokens.append(int(logits.argmax()))

    def _norm(self, name: str, x: Tensor) -> Tensor:
        scale = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + self.config.rms_norm_eps)
        return self.weights[name] * (x * scale).to(x.dtype)

    def _rotate(self, x: Tensor, start: int) -> Tensor:
        """The rotary embedding of heads x tokens x size, whose first token is at `start`."""
        _, count, size = x.shape
        frequencies = self.config.rope_theta ** -(torch.arange(0, size, 2) / size)
        angles = torch.arange(start, start + count)[:, None] * frequencies
        (a, b), cos, sin = x.chunk(2, -1), angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def _attend(self, layer: int, x: Tensor, text: Text) -> Tensor:
        name = f"layers.{layer}.self_attn"
        size = self.config.hidden_size // self.config.num_attention_heads
        queries, keys, values = (
            linear(x, self.weights[f"{name}.{part}_proj"]).view(len(x), -1, size).transpose(0, 1)
            for part in "qkv"
        )
        new = torch.stack([self._rotate(keys, text.cached), values])
        text.cache[layer] = torch.cat([text.cache[layer], new], 2) if text.cached else new
        mixed = scaled_dot_product_attention(
            self._rotate(queries, text.cached),
            *text.cache[layer],
            is_causal=not text.cached,
            scale=self.config.attention_multiplier,
            enable_gqa=True,
        )
        return linear(mixed.transpose(0, 1).flatten(1), self.weights[f"{name}.o_proj"])


def generate_undivided(folder: Path, prompts: list[list[int]], count: int) -> list[list[int]]:
    """Extends `prompts` with both halves in this process."""
    attention = Attention(folder)
    experts = load_experts(folder, range(attention.config.num_local_experts))

    def mix(rows: Tensor, choices: Tensor, weights: Tensor, layer: int) -> Tensor:
        outputs = rows.new_empty(*choices.shape, rows.shape[1])
        for number in choices.unique().tolist():
            row, place = torch.where(choices == number)
            outputs[row, place] = experts[layer, number](rows[row])
        return (outputs * weights[..., None]).sum(1).to(rows.dtype)

    texts = [Text(prompt) for prompt in prompts]
    for text in texts * count:
        step = attention.step(text)
        with contextlib.suppress(StopIteration):
            work = next(step)
            while True:
                work = step.send(mix(*work))
    return [text.tokens for text in texts]
