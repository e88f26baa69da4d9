"""BERT (Devlin et al., 2019) and RoBERTa on flat tokens. The letters in shapes are explained in `batching.batch`."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spanloom.batching.batch import EncoderBatch, HeadBatch
from spanloom.kernels.matmul import linear
from spanloom.models.attention import Pattern, attend, pattern
from spanloom.models.bert_config import BertConfig
from spanloom.models.dropout import dropout, key_at, residual
from spanloom.models.loss import LossOptions, OutputLoss
from spanloom.models.tensors import parameter
from spanloom.tasks.examples import CLASSIFIER, MASKED_LM, NEXT_SENTENCE, Example

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
}
_SITES = 4  # Dropout keys to a layer. It uses three; four keep each layer's keys aligned for the compiler.


class Dense(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight, self.bias = parameter(outputs, inputs), parameter(outputs)

    def forward(self, x: Tensor) -> Tensor:
        """[T, inputs] -> [T, outputs]"""
        return linear(x, self.weight, self.bias)


class Norm(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.weight, self.bias = parameter(config.hidden_size), parameter(config.hidden_size)
        self.epsilon = config.layer_norm_eps

    def forward(self, x: Tensor) -> Tensor:
        """[T, D] -> [T, D]"""
        return F.layer_norm(x.to(self.weight.dtype), self.weight.shape, self.weight, self.bias, self.epsilon)


class Embeddings(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.words = parameter(config.vocab_size, config.hidden_size)
        self.positions = parameter(config.max_position_embeddings, config.hidden_size)
        self.types = parameter(config.type_vocab_size, config.hidden_size)
        self.norm = Norm(config)
        self.first, self.rate = config.first_position, config.hidden_dropout_prob

    def forward(self, batch: EncoderBatch, key: Tensor | None) -> Tensor:
        """[I, D]. A model with one type, as RoBERTa is, has it for both texts."""
        types = F.embedding(batch.types.clamp(max=len(self.types) - 1), self.types)
        x = F.embedding(batch.inputs, self.words) + types + F.embedding(batch.position_ids + self.first, self.positions)
        return dropout(self.norm(x), self.rate, key)


class Layer(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        self.q, self.k, self.v, self.o = (Dense(width, width) for _ in range(4))
        self.wi, self.wo = Dense(width, inner), Dense(inner, width)
        self.attention_norm, self.output_norm = Norm(config), Norm(config)
        self.heads, self.activation = config.num_attention_heads, _ACTIVATIONS[config.hidden_act]
        self.rate, self.attention_rate = config.hidden_dropout_prob, config.attention_probs_dropout_prob

    def forward(self, x: Tensor, own: Pattern, keys: Tensor | None, wanted: Tensor | None = None) -> Tensor:
        """[I, D] -> [I, D]; or [N, D], for the `wanted` [N] tokens alone. `keys` is [_SITES]."""
        q, k, v = (part(x).unflatten(1, (self.heads, -1)) for part in (self.q, self.k, self.v))
        attended = attend(q * q.shape[2] ** -0.5, k, v, own, self.attention_rate, key_at(keys, 0))
        if wanted is not None:
            x, attended = x.index_select(0, wanted), attended.index_select(0, wanted)
        x = self.attention_norm(residual(x, self.o(attended), self.rate, key_at(keys, 1)))
        inner = self.activation(self.wi(x))
        result: Tensor = self.output_norm(residual(x, self.wo(inner), self.rate, key_at(keys, 2)))
        return result


class MaskedHead(nn.Module):
    """All of it but the matrix, which is the embedding."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.dense, self.norm = Dense(config.hidden_size, config.hidden_size), Norm(config)
        self.bias = parameter(config.vocab_size)
        self.activation = _ACTIVATIONS[config.hidden_act if config.model_type == "bert" else "gelu"]

    def forward(self, x: Tensor) -> Tensor:
        """[N, D] -> [N, D]"""
        result: Tensor = self.norm(self.activation(self.dense(x)))
        return result


class Bert(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.config, heads, width = config, config.heads, config.hidden_size
        self.embeddings = Embeddings(config)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.pooler = Dense(width, width) if heads.pools else None
        self.masked_lm = MaskedHead(config) if heads.masked_lm else None
        self.next_sentence = Dense(width, 2) if heads.next_sentence else None
        self.classifier = Dense(width, len(heads.classifier.labels)) if heads.classifier else None
        self.loss = OutputLoss()

    @property
    def dropout_sites(self) -> int:
        return _SITES * (len(self.layers) + 1)

    def regions(self) -> list[nn.Module]:
        """The parts worth compiling. Layers share one compilation, and the last has a second."""
        return [*self.layers, self.loss]

    @staticmethod
    def loss_counts(examples: Sequence[Example]) -> dict[str, int]:
        """What each of `forward`'s sums is divided by, over a whole batch."""
        counts = Counter(dict.fromkeys((MASKED_LM, NEXT_SENTENCE, CLASSIFIER), 0))
        for example in examples:
            counts.update({head: len(picks.positions) for head, picks in example.head_targets.items()})
        return dict(counts)

    def forward(
        self, batch: EncoderBatch, keys: Tensor | None = None, options: LossOptions | None = None
    ) -> dict[str, Tensor]:
        """A loss sum [] for each head in the batch. Dropout is on if `keys` [dropout_sites] are given."""
        states = self.states(batch, keys)
        return {head: self._loss(head, x, batch.picks[head], options or LossOptions()) for head, x in states.items()}

    def states(self, batch: EncoderBatch, keys: Tensor | None = None) -> dict[str, Tensor]:
        """What each head's output layer sees [N, D]."""
        keys = None if keys is None else keys.view(-1, _SITES)
        ends, own = key_at(keys, -1), pattern(batch.layout, batch.layout, self.embeddings.words)
        wanted = [picks.tokens for picks in batch.picks.values()]
        x = self.embeddings(batch, key_at(ends, 0))
        for index, layer in enumerate(self.layers, 1):
            # After the last attention, no token that no head looks at has any part in the result.
            x = layer(x, own, key_at(keys, index - 1), torch.cat(wanted) if index == len(self.layers) else None)
        parts = zip(batch.picks, x.split([len(tokens) for tokens in wanted]), strict=True)
        return {head: self._prepared(head, part, ends) for head, part in parts}

    def output_layer(self, head: str) -> tuple[Tensor, Tensor]:
        """Its matrix [classes, D] and its bias [classes]."""
        module = getattr(self, head)
        return self.embeddings.words if head == MASKED_LM else module.weight, module.bias

    def _prepared(self, head: str, x: Tensor, keys: Tensor | None) -> Tensor:
        """[N, D] -> [N, D]"""
        config = self.config
        if head == MASKED_LM:
            assert self.masked_lm is not None
            transformed: Tensor = self.masked_lm(x)
            return transformed
        rate = config.hidden_dropout_prob if config.classifier_dropout is None else config.classifier_dropout
        if head == NEXT_SENTENCE or self._kind != "tags":
            assert self.pooler is not None
            x = self.pooler(x if config.model_type == "bert" else dropout(x, rate, key_at(keys, 1))).tanh()
        return x if head == NEXT_SENTENCE else dropout(x, rate, key_at(keys, 2))

    def _loss(self, head: str, x: Tensor, picks: HeadBatch, options: LossOptions) -> Tensor:
        matrix, bias = self.output_layer(head)
        if head != CLASSIFIER or self._kind in ("label", "tags"):
            loss: Tensor = self.loss(x, matrix, picks.answers, picks.weights, options, bias)
            return loss
        with torch.autocast(x.device.type, enabled=False):  # bf16 would round a number to two digits
            logits, answers = F.linear(x.to(matrix.dtype), matrix, bias), picks.answers.to(matrix.dtype)
            if self._kind == "number":
                return ((logits - answers)[:, 0] ** 2 * picks.weights).sum()
            known = answers >= 0  # A row says nothing of another task's labels.
            losses = F.binary_cross_entropy_with_logits(logits, answers * known, reduction="none") * known
            return (losses.sum(1) / known.sum(1) * picks.weights).sum()

    @property
    def _kind(self) -> str | None:
        return self.config.heads.classifier.kind if self.config.heads.classifier else None
