"""BERT's encoder on flat tokens. `batching.batch` explains the letters in shapes."""

from torch import Tensor, nn

from spanloom.batching.batch import Tokens
from spanloom.models.attention import AttentionPattern, attend, attention_pattern
from spanloom.models.bert.config import BertConfig
from spanloom.models.dropout import dropout, key_at, residual
from spanloom.models.encoder import Encoder
from spanloom.models.layers import ACTIVATIONS, Embedding, LayerNorm, Linear, TensorModule

_SITES = 4  # Dropout keys per layer. Three are used; four keep each layer's keys aligned for the compiler.


class Layer(TensorModule):
    """A post-norm transformer layer."""

    def __init__(self, config: BertConfig, attention_output_dropout: bool) -> None:
        super().__init__()
        width = config.hidden_size
        self.q, self.k, self.v, self.o = (Linear(width, width) for _ in range(4))
        self.wi = Linear(width, config.intermediate_size)
        self.wo = Linear(config.intermediate_size, width)
        self.attention_norm = LayerNorm(width, config.layer_norm_eps)
        self.output_norm = LayerNorm(width, config.layer_norm_eps)
        self.config = config
        self.attention_output_rate = config.hidden_dropout_prob if attention_output_dropout else 0.0

    def forward(
        self, x: Tensor, pattern: AttentionPattern, dropout_keys: Tensor | None, positions: Tensor | None
    ) -> Tensor:
        """[I, D] -> [I, D], or [N, D] for only the tokens at `positions` [N]. `dropout_keys` is [_SITES]."""
        config = self.config
        q, k, v = (linear(x).unflatten(1, (config.num_attention_heads, -1)) for linear in (self.q, self.k, self.v))
        attended = attend(
            q * q.shape[2] ** -0.5, k, v, pattern, config.attention_probs_dropout_prob, key_at(dropout_keys, 0)
        )
        if positions is not None:
            x = x.index_select(0, positions)
            attended = attended.index_select(0, positions)
        x = self.attention_norm(residual(x, self.o(attended), self.attention_output_rate, key_at(dropout_keys, 1)))
        hidden = ACTIVATIONS[config.hidden_act](self.wi(x))
        return self.output_norm(residual(x, self.wo(hidden), config.hidden_dropout_prob, key_at(dropout_keys, 2)))


class BertEncoder(Encoder):
    def __init__(self, config: BertConfig, token_types: bool = True, attention_output_dropout: bool = True) -> None:
        super().__init__()
        self.words = Embedding(config.vocab_size, config.hidden_size)
        self.positions = Embedding(config.max_position_embeddings, config.hidden_size)
        self.types = Embedding(config.type_vocab_size, config.hidden_size) if token_types else None
        self.norm = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.layers = nn.ModuleList(Layer(config, attention_output_dropout) for _ in range(config.num_hidden_layers))
        self.config = config
        self.dropout_sites = _SITES * (config.num_hidden_layers + 1)

    def forward(self, inputs: Tokens, dropout_keys: Tensor | None, positions: Tensor) -> Tensor:
        x = self.words(inputs.ids)
        if self.types is not None:
            x = x + self.types(inputs.types.clamp(max=self.config.second_type))
        x = x + self.positions(inputs.position_ids + self.config.first_position)
        x = dropout(self.norm(x), self.config.hidden_dropout_prob, key_at(dropout_keys, -_SITES))
        pattern = attention_pattern(inputs.layout, inputs.layout, self.words.weight)
        layer_keys = None if dropout_keys is None else dropout_keys.view(-1, _SITES)
        for index, layer in enumerate(self.layers):
            # After the last attention, only the tokens that a head reads affect the result.
            x = layer(x, pattern, key_at(layer_keys, index), positions if index == len(self.layers) - 1 else None)
        return x
