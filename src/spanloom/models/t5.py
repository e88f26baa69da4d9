"""T5 (Raffel et al., 2020) on flat tokens. The letters in shapes are explained in `batching.batch`."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spanloom.batching.batch import Batch, Layout
from spanloom.kernels import pointwise
from spanloom.kernels.library import kernels_support
from spanloom.kernels.matmul import linear
from spanloom.models.attention import Pattern, attend, pattern
from spanloom.models.dropout import Dropout, dropout, for_kernels, key_at, residual
from spanloom.models.loss import LossOptions, OutputLoss
from spanloom.models.t5_config import T5Config
from spanloom.models.tensors import parameter
from spanloom.tasks.examples import Example

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "silu": F.silu,
    "gelu-tanh": partial(F.gelu, approximate="tanh"),
}
_SITES = 8  # Dropout keys to a block. It uses six at most; eight keep each block's keys aligned for the compiler.


class Norm(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.weight = parameter(config.d_model)
        self.bias = parameter(config.d_model) if config.norm == "layer" else None
        self.epsilon = config.layer_norm_epsilon

    def forward(self, x: Tensor) -> Tensor:
        """[T, D] -> [T, D]"""
        if self.bias is not None:
            return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.epsilon)
        if kernels_support(x, self.weight):
            return pointwise.rms_norm(x, self.weight, self.epsilon)
        return F.rms_norm(x, self.weight.shape, self.weight, self.epsilon)


class Attention(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        inner = config.num_heads * config.d_kv
        self.norm = Norm(config)
        self.q, self.k, self.v = (parameter(inner, config.d_model) for _ in range(3))
        self.o = parameter(config.d_model, inner)
        self.heads, self.rate = config.num_heads, config.dropout_rate

    def project(self, x: Tensor, *matrices: Tensor) -> list[Tensor]:
        """[T, D] -> a [T, H, E] for each matrix."""
        return [linear(x, matrix).unflatten(1, (self.heads, -1)) for matrix in matrices]

    def forward(self, x: Tensor, memory: Tensor | None, pattern: Pattern, keys: Tensor | None) -> Tensor:
        """`x` [T, D] with what it gains from attending to `memory` [I, D], or to itself. `keys` is [2]."""
        if memory is None:
            q, k, v = self.project(self.norm(x), self.q, self.k, self.v)
        else:
            q, k, v = *self.project(self.norm(x), self.q), *self.project(memory, self.k, self.v)
        attended = attend(q, k, v, pattern, self.rate, key_at(keys, 0))
        return residual(x, linear(attended, self.o), self.rate, key_at(keys, 1))


class FeedForward(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.norm = Norm(config)
        self.wi = parameter(config.d_ff, config.d_model)
        self.wi_linear = parameter(config.d_ff, config.d_model) if config.gated else None
        self.wo = parameter(config.d_model, config.d_ff)
        self.activation = config.feed_forward_proj.replace("gated-gelu", "gelu-tanh").removeprefix("gated-")
        self.rate = config.dropout_rate

    def forward(self, x: Tensor, keys: Tensor | None) -> Tensor:
        """`x` [T, D] with what it gains. `keys` is [2]."""
        normed = self.norm(x)
        gate = None if self.wi_linear is None else linear(normed, self.wi_linear)
        inner = self.activated(linear(normed, self.wi), gate, key_at(keys, 0))
        return residual(x, linear(inner, self.wo), self.rate, key_at(keys, 1))

    def activated(self, x: Tensor, gate: Tensor | None, key: Tensor | None) -> Tensor:
        """All three are [T, d_ff]."""
        if self.activation in pointwise.ACTIVATIONS and kernels_support(x, allow_bf16=True):
            return pointwise.activate(x, gate, None, self.activation, *for_kernels(self.rate, key))
        x = _ACTIVATIONS[self.activation](x)
        return dropout(x if gate is None else x * gate, self.rate, key)


class Block(nn.Module):
    def __init__(self, config: T5Config, is_decoder: bool) -> None:
        super().__init__()
        self.self_attention = Attention(config)
        self.cross_attention = Attention(config) if is_decoder else None
        self.feed_forward = FeedForward(config)

    def forward(
        self, x: Tensor, own: Pattern, memory: Tensor | None, cross: Pattern | None, keys: Tensor | None
    ) -> Tensor:
        """[T, D] -> [T, D]. `memory` is [I, D], and `keys` [_SITES]."""
        pairs = [None] * 3 if keys is None else list(keys.split(2))
        x = self.self_attention(x, None, own, pairs[0])
        if self.cross_attention is not None:
            x = self.cross_attention(x, memory, cross, pairs[1])
        result: Tensor = self.feed_forward(x, pairs[2])
        return result


class RelativeBias(nn.Module):
    def __init__(self, config: T5Config, is_decoder: bool) -> None:
        super().__init__()
        self.table = parameter(config.relative_attention_num_buckets, config.num_heads)
        self.both_ways, self.farthest = not is_decoder, config.relative_attention_max_distance

    def at(self, offsets: Tensor) -> Tensor:
        """The bias [H, N] for keys that lie `offsets` [N] after their query."""
        buckets = len(self.table) // 2 if self.both_ways else len(self.table)
        distance = offsets.abs() if self.both_ways else (-offsets).clamp(min=0)
        exact = buckets // 2
        spread = torch.log(distance.clamp(min=1) / exact) / math.log(self.farthest / exact) * (buckets - exact)
        bucket = torch.where(distance < exact, distance, (exact + spread.long()).clamp(max=buckets - 1))
        return F.embedding(bucket + buckets * (offsets > 0) if self.both_ways else bucket, self.table).T

    def forward(self, length: int) -> Tensor:
        """[H, 2L - 1]. Each diagonal is looked up once, which keeps the table's gradient cheap."""
        return self.at(torch.arange(1 - length, length, device=self.table.device))


class Stack(nn.Module):
    def __init__(self, config: T5Config, is_decoder: bool) -> None:
        super().__init__()
        layers = config.decoder_layers if is_decoder else config.num_layers
        self.bias = RelativeBias(config, is_decoder)
        self.blocks = nn.ModuleList(Block(config, is_decoder) for _ in range(layers))
        self.norm = Norm(config)
        self.dropout = Dropout(config.dropout_rate)
        self.is_decoder = is_decoder

    def forward(
        self, x: Tensor, layout: Layout, keys: Tensor | None, memory: Tensor | None = None, cross: Pattern | None = None
    ) -> Tensor:
        """[T, D] -> [T, D]. `keys` is [blocks + 1, _SITES]: the last row serves the stack's two ends."""
        own = pattern(layout, layout, x, self.bias(max(length for _, length in layout.shapes)), self.is_decoder)
        ends = key_at(keys, -1)
        x = self.dropout(x, key_at(ends, 0))
        for index, block in enumerate(self.blocks):
            x = block(x, own, memory, cross, key_at(keys, index))
        result: Tensor = self.dropout(self.norm(x), key_at(ends, 4))
        return result


class T5(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.config = config
        self.embedding = parameter(config.vocab_size, config.d_model)
        self.encoder = Stack(config, is_decoder=False)
        self.decoder = Stack(config, is_decoder=True)
        self.output = None if config.tie_word_embeddings else parameter(config.vocab_size, config.d_model)
        self.loss = OutputLoss()

    @property
    def head(self) -> Tensor:
        """[V, D]"""
        return self.embedding if self.output is None else self.output

    @property
    def dropout_sites(self) -> int:
        return _SITES * (len(self.encoder.blocks) + len(self.decoder.blocks) + 2)

    def regions(self) -> list[nn.Module]:
        """The parts worth compiling. Blocks of a stack share one compilation, so depth costs no compile time."""
        return [*self.encoder.blocks, *self.decoder.blocks, self.encoder.dropout, self.decoder.dropout, self.loss]

    @staticmethod
    def loss_counts(examples: Sequence[Example]) -> dict[str, int]:
        """What each of `forward`'s sums is divided by, over a whole batch."""
        return {"targets": sum(len(example.target) for example in examples)}

    def forward(
        self, batch: Batch, keys: Tensor | None = None, options: LossOptions | None = None
    ) -> dict[str, Tensor]:
        """Named loss sums []. Dropout is on if `keys` [dropout_sites] are given."""
        states = self.states(batch, keys)
        return {"targets": self.loss(states, self.head, batch.targets, batch.weights, options or LossOptions())}

    def states(self, batch: Batch, keys: Tensor | None = None) -> Tensor:
        """What the output layer sees [T, D], when the decoder is fed the true targets."""
        previous = torch.where(batch.starts, self.config.decoder_start_token_id, batch.targets.roll(1))
        # One lookup for both stacks, since each lookup's gradient is as large as the whole table.
        embedded = F.embedding(torch.cat([batch.inputs, previous]), self.embedding)
        inputs, targets = embedded.split([len(batch.inputs), len(previous)])
        split = len(self.encoder.blocks) + 1
        encoder_keys, decoder_keys = (None, None) if keys is None else keys.view(-1, _SITES).tensor_split([split])
        memory = self.encoder(inputs, batch.input_layout, encoder_keys)
        cross = pattern(batch.target_layout, batch.input_layout, memory)
        return self.scaled(self.decoder(targets, batch.target_layout, decoder_keys, memory, cross))

    def scaled(self, states: Tensor) -> Tensor:
        """[T, D] -> [T, D]"""
        return states * self.config.d_model**-0.5 if self.config.scale_decoder_outputs else states
