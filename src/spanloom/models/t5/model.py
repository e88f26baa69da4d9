"""T5 on flat tokens. `batching.batch` explains the letters in shapes."""

import math
from collections.abc import Callable
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spanloom.batching.batch import Batch, Layout
from spanloom.kernels import pointwise
from spanloom.kernels.library import kernels_support
from spanloom.models.attention import AttentionPattern, attend, attention_pattern
from spanloom.models.dropout import Dropout, dropout, kernel_arguments, key_at, residual
from spanloom.models.heads.base import Head
from spanloom.models.layers import ACTIVATIONS, Embedding, LayerNorm, Linear, TensorModule, parameter
from spanloom.models.model import Decoder, Model, PaddedSeq2Seq
from spanloom.models.t5.config import T5Config
from spanloom.tasks.examples import TEXT

_ACTIVATIONS = ACTIVATIONS | {"gelu-tanh": ACTIVATIONS["gelu_new"]}
_SITES = 8  # Dropout keys per block. Six are used at most; eight keep each block's keys aligned for the compiler.


class RmsNorm(TensorModule):
    def __init__(self, width: int, epsilon: float) -> None:
        super().__init__()
        self.weight = parameter(width)
        self.epsilon = epsilon

    def forward(self, x: Tensor) -> Tensor:
        """[T, D] -> [T, D]"""
        if kernels_support(x, self.weight):
            return pointwise.rms_norm(x, self.weight, self.epsilon)
        return F.rms_norm(x, self.weight.shape, self.weight, self.epsilon)


def _make_norm(config: T5Config) -> TensorModule:
    return (RmsNorm if config.norm == "rms" else LayerNorm)(config.d_model, config.layer_norm_epsilon)


class Attention(TensorModule):
    """Pre-norm attention, with its residual connection."""

    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.q, self.k, self.v = (Linear(config.d_model, config.shape.attention_width, bias=False) for _ in range(3))
        self.o = Linear(config.shape.attention_width, config.d_model, bias=False)
        self.norm = _make_norm(config)
        self.heads = config.num_heads
        self.dropout_rate = config.dropout_rate

    def project(self, x: Tensor, *linears: Linear) -> list[Tensor]:
        """[T, D] -> a [T, H, E] for each of `linears`."""
        return [linear(x).unflatten(1, (self.heads, -1)) for linear in linears]

    def forward(
        self, x: Tensor, memory: Tensor | None, pattern: AttentionPattern, dropout_keys: Tensor | None
    ) -> Tensor:
        """[T, D] -> [T, D]. It attends to the encoder's output `memory` [I, D], or to `x`. `dropout_keys` is [2]."""
        normed = self.norm(x)
        (q,) = self.project(normed, self.q)
        k, v = self.project(normed if memory is None else memory, self.k, self.v)
        attended = attend(q, k, v, pattern, self.dropout_rate, key_at(dropout_keys, 0))
        return residual(x, self.o(attended), self.dropout_rate, key_at(dropout_keys, 1))


class FeedForward(TensorModule):
    """The pre-norm feed-forward layer, gated or not, with its residual connection."""

    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.wi = Linear(config.d_model, config.d_ff, bias=False)
        self.wi_linear = Linear(config.d_model, config.d_ff, bias=False) if config.shape.gated else None
        self.wo = Linear(config.d_ff, config.d_model, bias=False)
        self.norm = _make_norm(config)
        self.activation = config.feed_forward_proj.replace("gated-gelu", "gelu-tanh").removeprefix("gated-")
        self.dropout_rate = config.dropout_rate

    def forward(self, x: Tensor, dropout_keys: Tensor | None) -> Tensor:
        """[T, D] -> [T, D]. `dropout_keys` is [2]."""
        normed = self.norm(x)
        gate = None if self.wi_linear is None else self.wi_linear(normed)
        hidden = self.activate(self.wi(normed), gate, key_at(dropout_keys, 0))
        return residual(x, self.wo(hidden), self.dropout_rate, key_at(dropout_keys, 1))

    def activate(self, x: Tensor, gate: Tensor | None, key: Tensor | None) -> Tensor:
        """Return dropout(activation(x) * gate). All are [T, d_ff]."""
        if self.activation in pointwise.ACTIVATIONS and kernels_support(x, allow_bf16=True):
            return pointwise.activate(x, gate, None, self.activation, *kernel_arguments(self.dropout_rate, key))
        x = _ACTIVATIONS[self.activation](x)
        return dropout(x if gate is None else x * gate, self.dropout_rate, key)


class RelativeBias(TensorModule):
    """The learned attention bias, which depends on the bucket of the distance from query to key."""

    def __init__(self, config: T5Config, is_decoder: bool) -> None:
        super().__init__()
        self.weight = parameter(config.relative_attention_num_buckets, config.num_heads)
        self.bidirectional = not is_decoder
        self.max_distance = config.relative_attention_max_distance

    def forward(self, first_offset: int, last_offset: int) -> Tensor:
        """Return the bias [H, offsets] of each offset in this inclusive range. An offset is key minus query."""
        offsets = torch.arange(first_offset, last_offset + 1, device=self.weight.device)
        buckets = len(self.weight) // 2 if self.bidirectional else len(self.weight)
        distance = offsets.abs() if self.bidirectional else (-offsets).clamp(min=0)
        exact = buckets // 2  # Distances below this have a bucket each; the rest share buckets on a log scale.
        scaled = torch.log(distance.clamp(min=1) / exact) / math.log(self.max_distance / exact) * (buckets - exact)
        bucket = torch.where(distance < exact, distance, (exact + scaled.long()).clamp(max=buckets - 1))
        return F.embedding(bucket + buckets * (offsets > 0) if self.bidirectional else bucket, self.weight).T

    def added_to(self, pattern: AttentionPattern) -> AttentionPattern:
        longest = pattern.keys.longest
        return pattern.for_layer(self(1 - longest, longest - 1))


class Block(TensorModule):
    def __init__(self, config: T5Config, is_decoder: bool) -> None:
        super().__init__()
        self.bias = RelativeBias(config, is_decoder) if config.has_bias_per_layer else None
        self.self_attention = Attention(config)
        if is_decoder:
            self.cross_attention = Attention(config)
        self.feed_forward = FeedForward(config)

    def forward(
        self,
        x: Tensor,
        pattern: AttentionPattern,
        memory: Tensor | None,
        cross_pattern: AttentionPattern | None,
        dropout_keys: Tensor | None,
    ) -> Tensor:
        """[T, D] -> [T, D]. `memory` [I, D] is the encoder's output, in a decoder. `dropout_keys` is [_SITES]."""
        key_pairs = [None] * 3 if dropout_keys is None else list(dropout_keys.split(2))
        if self.bias is not None:
            pattern = self.bias.added_to(pattern)
        x = self.self_attention(x, None, pattern, key_pairs[0])
        if memory is not None:
            x = self.cross_attention(x, memory, cross_pattern, key_pairs[1])
        return self.feed_forward(x, key_pairs[2])


class Stack(TensorModule):
    """The encoder or the decoder."""

    def __init__(self, config: T5Config, is_decoder: bool) -> None:
        super().__init__()
        layers = config.shape.decoder_layers if is_decoder else config.num_layers
        self.bias = None if config.has_bias_per_layer else RelativeBias(config, is_decoder)
        self.blocks = cast(list[Block], nn.ModuleList(Block(config, is_decoder) for _ in range(layers)))
        self.norm = _make_norm(config)
        self.dropout = Dropout(config.dropout_rate)

    def forward(
        self,
        x: Tensor,
        layout: Layout,
        dropout_keys: Tensor | None = None,
        memory: Tensor | None = None,
        cross: AttentionPattern | None = None,
    ) -> Tensor:
        """[T, D] -> [T, D]. `dropout_keys` is [blocks + 1, _SITES], and the last row is for the input and output."""
        pattern = attention_pattern(layout, layout, x, causal=memory is not None)
        if self.bias is not None:
            pattern = self.bias.added_to(pattern)
        outer_keys = key_at(dropout_keys, -1)
        x = self.dropout(x, key_at(outer_keys, 0))
        for index, block in enumerate(self.blocks):
            x = block(x, pattern, memory, cross, key_at(dropout_keys, index))
        return self.dropout(self.norm(x), key_at(outer_keys, 4))

    def block_biases(self, first_offset: int, last_offset: int) -> list[Tensor]:
        """Return each block's bias [H, offsets], for the offsets in this inclusive range."""
        if self.bias is not None:
            return [self.bias(first_offset, last_offset)] * len(self.blocks)
        return [block.bias(first_offset, last_offset) for block in self.blocks if block.bias is not None]


class TextHead(Head):
    """Predicts the next token. Its matrix is the one that `embeddings` returns, unless the config unties it."""

    name = TEXT

    def __init__(self, config: T5Config, embeddings: Callable[[], Tensor]) -> None:
        super().__init__()
        self.output = None if config.tie_word_embeddings else Linear(config.d_model, config.vocab_size, bias=False)
        self.scale = config.d_model**-0.5 if config.scale_decoder_outputs else None
        self.embeddings = embeddings

    def transform(self, states: Tensor, key: Tensor | None) -> Tensor:
        return states if self.scale is None else states * self.scale

    def output_layer(self) -> tuple[Tensor, None]:
        return self.embeddings() if self.output is None else self.output.merged_weight(), None


class T5(Model):
    config: T5Config

    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.config = config
        self.embedding = Embedding(config.vocab_size, config.d_model)
        self.heads = nn.ModuleDict({TEXT: TextHead(config, self.embedding.matrix)})
        self.encoder = Stack(config, is_decoder=False)
        self.decoder = Stack(config, is_decoder=True)
        self.dropout_sites = _SITES * (len(self.encoder.blocks) + len(self.decoder.blocks) + 2)

    def features(self, batch: Batch, dropout_keys: Tensor | None = None) -> dict[str, Tensor]:
        """The decoder is fed the true targets, shifted right by one."""
        inputs, targets = batch.inputs, batch.decoder
        assert targets is not None
        shifted = torch.where(targets.position_ids == 0, self.config.decoder_start_token_id, targets.ids.roll(1))
        # One lookup serves both stacks, since each lookup's gradient is as large as the whole table.
        encoder_x, decoder_x = self.embedding(torch.cat([inputs.ids, shifted])).split([len(inputs.ids), len(shifted)])
        key_rows = [len(self.encoder.blocks) + 1]
        encoder_keys, decoder_keys = (
            (None, None) if dropout_keys is None else dropout_keys.view(-1, _SITES).tensor_split(key_rows)
        )
        memory = self.encoder(encoder_x, inputs.layout, encoder_keys)
        cross = attention_pattern(targets.layout, inputs.layout, memory)
        states = self.decoder(decoder_x, targets.layout, decoder_keys, memory, cross)
        return {TEXT: self.head(TEXT).transform(states, None)}

    def compile_regions(self) -> list[nn.Module]:
        return [*super().compile_regions(), self.encoder.dropout, self.decoder.dropout]

    def make_decoder(self, static_shapes: bool = False) -> Decoder:
        from spanloom.models.t5.decoder import TorchDecoder
        from spanloom.models.t5.native_decoder import NativeDecoder

        if not static_shapes and NativeDecoder.supports(self):
            return NativeDecoder(self)
        return TorchDecoder(self, static_shapes)

    def padded_seq2seq(self) -> PaddedSeq2Seq:
        from spanloom.models.t5.padded import PaddedT5

        return PaddedT5(self)
