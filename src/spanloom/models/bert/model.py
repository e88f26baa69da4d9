"""BERT's encoder on flat tokens. `batching.batch` explains the letters in shapes."""

from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor, nn

from spanloom.batching.batch import Layout, Tokens
from spanloom.kernels.layer import Affine, EncoderLayer, LayerTensors, Pack
from spanloom.models.attention import AttentionPattern, attend, attention_pattern
from spanloom.models.bert.config import BertLikeConfig
from spanloom.models.dropout import dropout, key_at, residual
from spanloom.models.encoder import Encoder
from spanloom.models.layers import ACTIVATIONS, Embedding, LayerNorm, Linear, TensorModule
from spanloom.models.packing import affine

SITES = 4  # Dropout keys per layer. Three are used; four keep each layer's keys aligned for the compiler.


class Layer(TensorModule):
    """A post-norm transformer layer. Some families have no dropout before one of its residual connections."""

    def __init__(
        self, config: BertLikeConfig, attention_output_dropout: bool = True, output_dropout: bool = True
    ) -> None:
        super().__init__()
        width = config.hidden_size
        self.q, self.k, self.v, self.o = (Linear(width, width) for _ in range(4))
        self.wi = Linear(width, config.intermediate_size)
        self.wo = Linear(config.intermediate_size, width)
        self.attention_norm = LayerNorm(width, config.layer_norm_eps)
        self.output_norm = LayerNorm(width, config.layer_norm_eps)
        self.config = config
        self.scale: float = (width // config.num_attention_heads) ** -0.5  # of the queries
        self.attention_output_rate = config.hidden_dropout_prob if attention_output_dropout else 0.0
        self.output_rate = config.hidden_dropout_prob if output_dropout else 0.0

    def forward(
        self, x: Tensor, pattern: AttentionPattern, dropout_keys: Tensor | None, positions: Tensor | None
    ) -> Tensor:
        """[I, D] -> [I, D], or [N, D] for only the tokens at `positions` [N]. `dropout_keys` is [SITES]."""
        config = self.config
        q, k, v = (linear(x).unflatten(1, (config.num_attention_heads, -1)) for linear in (self.q, self.k, self.v))
        attended = attend(q * self.scale, k, v, pattern, config.attention_probs_dropout_prob, key_at(dropout_keys, 0))
        if positions is not None:
            x = x.index_select(0, positions)
            attended = attended.index_select(0, positions)
        x = self.attention_norm(residual(x, self.o(attended), self.attention_output_rate, key_at(dropout_keys, 1)))
        hidden = ACTIVATIONS[config.hidden_act](self.wi(x))
        return self.output_norm(residual(x, self.wo(hidden), self.output_rate, key_at(dropout_keys, 2)))

    def packed(self, pack: Pack) -> EncoderLayer | None:
        if type(self).forward is not Layer.forward:
            return None
        weights = [self.q.merged_weight() * self.scale, self.k.merged_weight(), self.v.merged_weight()]
        biases = [cast(Tensor, self.q.bias) * self.scale, cast(Tensor, self.k.bias), cast(Tensor, self.v.bias)]
        tensors = LayerTensors(
            qkv=Affine(torch.cat(weights), torch.cat(biases)),
            o=affine(self.o),
            wi=affine(self.wi),
            gate=None,
            wo=affine(self.wo),
            attention_norm=affine(self.attention_norm),
            feed_forward_norm=affine(self.output_norm),
        )
        config = self.config
        heads = config.num_attention_heads
        return EncoderLayer(tensors, pack, heads, config.hidden_act, config.layer_norm_eps, is_pre_norm=False)


class BertEncoder(Encoder):
    """Embeddings and a stack of `layers`, by default BERT's. Related families override one method or another."""

    def __init__(self, config: BertLikeConfig, layers: Iterable[Layer] = ()) -> None:
        super().__init__()
        width = config.projected_from or config.hidden_size
        self.words = Embedding(config.vocab_size, width)
        self.positions = Embedding(config.max_position_embeddings, width) if config.has_position_embeddings else None
        self.types = Embedding(config.type_vocab_size, width) if config.type_vocab_size else None
        self.norm = LayerNorm(width, config.layer_norm_eps)
        self.projection = Linear(width, config.hidden_size) if config.projected_from else None
        self.layers = nn.ModuleList(layers or (Layer(config) for _ in range(config.num_hidden_layers)))
        self.config = config
        self.dropout_sites = SITES * (config.num_hidden_layers + 1)

    def forward(self, inputs: Tokens, dropout_keys: Tensor | None, positions: Tensor | None) -> Tensor:
        x = self.embed(inputs, key_at(dropout_keys, -SITES))
        pattern = self.pattern(inputs.layout)
        layer_keys = None if dropout_keys is None else dropout_keys.view(-1, SITES)
        for index, layer in enumerate(self.layers_in_order()):
            # After the last attention, only the tokens that a head reads affect the result.
            is_last = index == self.config.num_hidden_layers - 1
            x = layer(x, pattern, key_at(layer_keys, index), positions if is_last else None)
        return x

    def embed(self, inputs: Tokens, dropout_key: Tensor | None) -> Tensor:
        """Return the first layer's input [I, D]."""
        x = self.words(inputs.ids)
        if self.types is not None:
            x = x + self.types(inputs.types.clamp(max=self.config.second_type))
        if self.positions is not None:
            x = x + self.positions(inputs.position_ids + self.config.first_position)
        x = dropout(self.norm(x), self.config.hidden_dropout_prob, dropout_key)
        # Under autocast the projection gives bf16, and the residual stream must keep the weights' precision.
        return x if self.projection is None else self.projection(x).to(x.dtype)

    def pattern(self, layout: Layout) -> AttentionPattern:
        return attention_pattern(layout, layout, self.words.weight)

    def layers_in_order(self) -> Iterable[nn.Module]:
        """Return the layer for each of the config's `num_hidden_layers`."""
        return self.layers
