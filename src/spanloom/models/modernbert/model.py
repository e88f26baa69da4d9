"""ModernBERT on flat tokens. `batching.batch` explains the letters in shapes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from spanloom.batching.batch import Batch, Tokens
from spanloom.kernels.layer import Affine, EncoderLayer, LayerTensors, Pack
from spanloom.models.attention import AttentionPattern, attend, attention_pattern
from spanloom.models.dropout import dropout, key_at, residual
from spanloom.models.encoder import Encoder, EncoderModel, Pooler
from spanloom.models.heads.base import Head, HeadSettings
from spanloom.models.layers import ACTIVATIONS, Embedding, LayerNorm, Linear, TensorModule, parameter
from spanloom.models.modernbert.config import GLOBAL, LOCAL, ModernBertConfig
from spanloom.models.packing import affine
from spanloom.tasks.examples import MASKED_LM

_SITES = 4  # Dropout keys per layer. Three are used; four keep each layer's keys aligned for the compiler.
_HEAD_KEY = -2  # the index of the heads' dropout key


class Rotation(NamedTuple):
    """Rotary positions (Su et al., 2021), which turn dimension i of a head together with dimension i + E / 2."""

    cos: Tensor  # [T, 1, E]
    sin: Tensor  # [T, 1, E], negated in the first half

    @classmethod
    def at(cls, position_ids: Tensor, width: int, theta: float) -> "Rotation":
        frequencies = 1.0 / theta ** (torch.arange(0, width, 2, device=position_ids.device) / width)
        angles = position_ids[:, None, None] * frequencies
        sin = angles.sin()
        return cls(angles.cos().repeat(1, 1, 2), torch.cat([-sin, sin], 2))

    def apply(self, x: Tensor) -> Tensor:
        """[T, H, E] -> [T, H, E]"""
        return torch.addcmul(x * self.cos, x.roll(x.shape[2] // 2, 2), self.sin).to(x.dtype)


def _norm(config: ModernBertConfig) -> LayerNorm:
    return LayerNorm(config.hidden_size, config.norm_eps, config.norm_bias)


class Layer(TensorModule):
    """A pre-norm transformer layer with a gated feed-forward part."""

    def __init__(self, config: ModernBertConfig, is_first: bool) -> None:
        super().__init__()
        width = config.hidden_size
        self.attention_norm = None if is_first else _norm(config)  # The embeddings have just been normalized.
        self.qkv = Linear(width, 3 * width, config.attention_bias)
        self.o = Linear(width, width, config.attention_bias)
        self.feed_forward_norm = _norm(config)
        self.wi = Linear(width, 2 * config.intermediate_size, config.mlp_bias)
        self.wo = Linear(config.intermediate_size, width, config.mlp_bias)
        self.config = config

    def forward(
        self,
        x: Tensor,
        pattern: AttentionPattern,
        dropout_keys: Tensor | None,
        positions: Tensor | None,
        rotation: Rotation,
    ) -> Tensor:
        """[I, D] -> [I, D], or [N, D] for only the tokens at `positions` [N]. `dropout_keys` is [_SITES]."""
        config = self.config
        normalized = x if self.attention_norm is None else self.attention_norm(x)
        q, k, v = self.qkv(normalized).unflatten(1, (3, config.num_attention_heads, -1)).unbind(1)
        q = rotation.apply(q) * q.shape[2] ** -0.5
        k = rotation.apply(k)
        v = v.contiguous()  # A view would keep the unrotated queries and keys until the backward pass.
        attended = attend(q, k, v, pattern, config.attention_dropout, key_at(dropout_keys, 0))
        if positions is not None:
            x = x.index_select(0, positions)
            attended = attended.index_select(0, positions)
        x = residual(x, self.o(attended), config.attention_dropout, key_at(dropout_keys, 1))
        hidden, gate = self.wi(self.feed_forward_norm(x)).chunk(2, 1)
        hidden = ACTIVATIONS[config.hidden_activation](hidden) * gate
        return x + self.wo(dropout(hidden, config.mlp_dropout, key_at(dropout_keys, 2)))

    def packed(self, pack: Pack) -> EncoderLayer:
        config = self.config
        heads = config.num_attention_heads
        scales = torch.tensor([(config.hidden_size // heads) ** -0.5, 1, 1]).repeat_interleave(config.hidden_size)
        qkv_bias = None if self.qkv.bias is None else self.qkv.bias * scales
        hidden_weight, gate_weight = self.wi.merged_weight().chunk(2)
        hidden_bias, gate_bias = (None, None) if self.wi.bias is None else self.wi.bias.chunk(2)
        tensors = LayerTensors(
            qkv=Affine(self.qkv.merged_weight() * scales[:, None], qkv_bias),
            o=affine(self.o),
            wi=Affine(hidden_weight, hidden_bias),
            gate=Affine(gate_weight, gate_bias),
            wo=affine(self.wo),
            attention_norm=None if self.attention_norm is None else affine(self.attention_norm),
            feed_forward_norm=affine(self.feed_forward_norm),
        )
        return EncoderLayer(tensors, pack, heads, config.hidden_activation, config.norm_eps, is_pre_norm=True)


class ModernBertEncoder(Encoder):
    def __init__(self, config: ModernBertConfig) -> None:
        super().__init__()
        self.words = Embedding(config.vocab_size, config.hidden_size)
        self.norm = _norm(config)
        self.layers = nn.ModuleList(Layer(config, index == 0) for index in range(config.num_hidden_layers))
        self.final_norm = _norm(config)
        self.config = config
        self.dropout_sites = _SITES * (config.num_hidden_layers + 1)

    def forward(self, inputs: Tokens, dropout_keys: Tensor | None, positions: Tensor | None) -> Tensor:
        """Without `positions`, return the states of all tokens."""
        config = self.config
        x = dropout(self.norm(self.words(inputs.ids)), config.embedding_dropout, key_at(dropout_keys, -_SITES))
        pattern = attention_pattern(inputs.layout, inputs.layout, self.words.weight, fused=True)
        patterns = {GLOBAL: pattern, LOCAL: pattern.for_layer(window=config.window)}
        head_width = config.hidden_size // config.num_attention_heads
        rotations = {
            GLOBAL: Rotation.at(inputs.position_ids, head_width, config.global_rope_theta),
            LOCAL: Rotation.at(inputs.position_ids, head_width, config.local_rope_theta),
        }
        layer_keys = None if dropout_keys is None else dropout_keys.view(-1, _SITES)
        for index, (layer, kind) in enumerate(zip(self.layers, config.attention_types, strict=True)):
            # After the last attention, only the tokens that a head reads affect the result.
            wanted = positions if index == len(self.layers) - 1 else None
            x = layer(x, patterns[kind], key_at(layer_keys, index), wanted, rotations[kind])
        return self.final_norm(x)


class SharedTransform(Pooler):
    """A dense layer and a norm that come before every head. Pre-training learns them, and a classifier keeps them."""

    def __init__(self, config: ModernBertConfig) -> None:
        super().__init__(config.hidden_size, ACTIVATIONS[config.classifier_activation])
        self.dense = Linear(config.hidden_size, config.hidden_size, config.classifier_bias)
        self.norm = _norm(config)

    def forward(self, x: Tensor, key: Tensor | None) -> Tensor:
        return self.norm(self.activation(self.dense(x)))

    def reset_for(self, states: Tensor) -> None:
        """Keep the pre-trained weights, which other heads read too."""


class TiedHead(Head):
    """Predicts masked tokens with the word embeddings, which `embeddings` returns, and no other matrix."""

    name = MASKED_LM

    def __init__(self, embeddings: Callable[[], Tensor], bias: bool) -> None:
        super().__init__()
        self.bias = parameter(len(embeddings())) if bias else None
        self.embeddings = embeddings

    def transform(self, states: Tensor, key: Tensor | None) -> Tensor:
        return states

    def output_layer(self) -> tuple[Tensor, Tensor | None]:
        return self.embeddings(), self.bias


class ModernBertModel(EncoderModel):
    """Unlike in other encoders, every head reads the `pooler`, and a whole text may be the mean of its tokens."""

    def __init__(self, config: ModernBertConfig) -> None:
        encoder = ModernBertEncoder(config)
        transform = SharedTransform(config)
        rate = config.classifier_dropout
        settings = HeadSettings(config.hidden_size, config.norm_eps, transform.activation, rate, rate)
        super().__init__(config, encoder, transform, settings)
        if config.heads.masked_lm:
            self.heads[MASKED_LM] = TiedHead(encoder.words.matrix, config.decoder_bias)
        self.pooler = transform if self.heads else None

    def features(self, batch: Batch, dropout_keys: Tensor | None = None) -> dict[str, Tensor]:
        assert self.pooler is not None
        features = {}
        for name, states in zip(batch.targets, self.states(batch, dropout_keys), strict=True):
            features[name] = self.head(name).transform(self.pooler(states, None), key_at(dropout_keys, _HEAD_KEY))
        return features
