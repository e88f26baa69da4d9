"""A T5's tensors under their Hugging Face names, and their first values, which are drawn as in t5x."""

import math
import re
from functools import partial

import torch
from torch import Tensor, nn

from spanloom.batching.order import derive_seed
from spanloom.models.t5_config import T5Config
from spanloom.models.tensor_files import LazyTensors

EMBEDDING, HEAD = "shared.weight", "lm_head.weight"
# The standard deviation of a unit normal cut at ±2, which a truncated draw is divided by.
_TRUNCATED_STD = 0.87962566103423978
_NEW_TOKEN_SPREAD = 0.5  # of the known tokens': enough for the encoder to tell new ones apart from the first step


def public_name(name: str, config: T5Config) -> str:
    match name.split("."):
        case ["embedding"]:
            return EMBEDDING
        case ["output"]:
            return HEAD
        case [stack, "norm", role]:
            return f"{stack}.final_layer_norm.{role}"
        case [stack, "bias", _]:
            return f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        case [stack, "blocks", index, part, tensor, *roles]:
            layer, module = {
                "self_attention": (0, "SelfAttention"),
                "cross_attention": (1, "EncDecAttention"),
                "feed_forward": (2 if stack == "decoder" else 1, "DenseReluDense"),
            }[part]
            if config.gated:
                tensor = {"wi": "wi_0", "wi_linear": "wi_1"}.get(tensor, tensor)
            leaf = "layer_norm" if tensor == "norm" else f"{module}.{tensor}"
            return f"{stack}.block.{index}.layer.{layer}.{leaf}.{roles[0] if roles else 'weight'}"
    raise KeyError(name)


def draw(name: str, shape: torch.Size, config: T5Config, generator: torch.Generator) -> Tensor:
    return _draw(name, shape, config, generator) * config.initializer_factor


def _draw(name: str, shape: torch.Size, config: T5Config, generator: torch.Generator) -> Tensor:
    values, fan_in = torch.empty(shape), shape[-1]
    if "layer_norm" in name:
        return values.fill_(name.endswith("weight"))
    if name == EMBEDDING:
        return values.normal_(generator=generator)
    if "relative_attention_bias" in name:
        bound = math.sqrt(6 / sum(shape))
        return values.uniform_(-bound, bound, generator=generator)
    if re.search(r"Attention\.[qkvo]\.", name):
        # The queries carry the 1/sqrt(d_kv) that T5's attention leaves out.
        return values.normal_(0, (fan_in * config.d_kv if ".q." in name else fan_in) ** -0.5, generator=generator)
    return nn.init.trunc_normal_(values, generator=generator).mul_(fan_in**-0.5 / _TRUNCATED_STD)


def with_more_tokens(values: LazyTensors, known: int, size: int, rows: int, seed: int) -> LazyTensors:
    """With `rows` rows, and first values for the new tokens from id `known` to `size`.

    They start around the mean of the known ones, so that no new token is likely before it is trained (Hewitt, 2021).
    """

    def extended(name: str, role: str) -> Tensor:
        old = values[name]()
        mean, spread = old[:known].mean(0), old[:known].std(0)
        noise = torch.randn(size - known, len(mean), generator=torch.Generator().manual_seed(derive_seed(seed, role)))
        new = torch.cat([old, mean.expand(rows - len(old), -1)])
        new[known:size] = mean + _NEW_TOKEN_SPREAD * spread * noise
        return new

    roles = {EMBEDDING: "embedding", HEAD: "output"}
    return values | {name: partial(extended, name, role) for name, role in roles.items() if name in values}
