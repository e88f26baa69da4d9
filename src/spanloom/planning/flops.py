"""The arithmetic of a model on real tokens: its matrix products alone, at two FLOPs for each multiplication."""

from spanloom.models.bert_config import BertConfig
from spanloom.models.configs import Config
from spanloom.models.t5_config import T5Config
from spanloom.tasks.examples import MASKED_LM, Example


def training_flops(config: Config, example: Example) -> int:
    """The backward pass costs twice what the forward pass does."""
    return 3 * forward_flops(config, example)


def forward_flops(config: Config, example: Example) -> int:
    inputs = len(example.input)
    if isinstance(config, BertConfig):
        picks = {head: len(own.positions) for head, own in example.head_targets.items()}
        return encoder_flops(config, inputs, sum(picks.values())) + _masked_flops(config, picks.get(MASKED_LM, 0))
    return encoder_flops(config, inputs) + decoder_flops(config, inputs, len(example.target))


def encoder_flops(config: Config, inputs: int, picks: int = 1) -> int:
    """For T5, with the keys and values that its decoder reads. Past its attention, BERT's last layer has `picks`."""
    if isinstance(config, BertConfig):
        width = config.hidden_size
        before, after = width * (3 * width + 2 * inputs), width * (width + 2 * config.intermediate_size)
        return 2 * (config.num_hidden_layers * inputs * (before + after) - (inputs - picks) * after)
    inner, projection, feed_forward = _sizes(config)
    layer = 4 * projection + feed_forward + 2 * inputs * inner
    return 2 * inputs * (config.num_layers * layer + config.decoder_layers * 2 * projection)


def decoder_flops(config: T5Config, inputs: int, targets: int) -> int:
    inner, projection, feed_forward = _sizes(config)
    layer = 6 * projection + feed_forward + 2 * (targets + inputs) * inner
    return 2 * targets * (config.decoder_layers * layer + config.d_model * config.vocab_size)


def _masked_flops(config: BertConfig, picks: int) -> int:
    return 2 * picks * config.hidden_size * (config.hidden_size + config.vocab_size)


def _sizes(config: T5Config) -> tuple[int, int, int]:
    inner = config.num_heads * config.d_kv
    return inner, config.d_model * inner, config.d_model * config.d_ff * (3 if config.gated else 2)
