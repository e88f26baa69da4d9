"""Counts a model's FLOPs: only matmuls, at two FLOPs per multiply-add. `inputs` and `targets` are unpadded lengths."""

from spanloom.models.config import Shape
from spanloom.tasks.examples import MASKED_LM, Example


def training_flops(shape: Shape, example: Example) -> int:
    """The backward pass costs twice as much as the forward pass."""
    return 3 * forward_flops(shape, example)


def forward_flops(shape: Shape, example: Example) -> int:
    inputs = len(example.input)
    counts = example.target_counts
    masked_lm = 2 * counts.get(MASKED_LM, 0) * (shape.embedding_width or shape.width) * (shape.width + shape.vocabulary)
    decoder = decoder_flops(shape, inputs, len(example.target))
    positions = sum(len(targets.positions) for targets in example.head_targets.values())
    return encoder_flops(shape, inputs, positions) + decoder + masked_lm


def encoder_flops(shape: Shape, inputs: int, predictions: int = 1) -> int:
    """Include cross-attention's keys and values. With no decoder, the last layer outputs only `predictions` tokens."""
    projection, feed_forward = _matrix_sizes(shape)
    per_token = shape.encoder_layers * (4 * projection + feed_forward) + shape.decoder_layers * 2 * projection
    per_token += ((shape.embedding_width or 0) + shape.convolution_size * shape.width) * shape.width
    attention = (6 if shape.relative_scores else 2) * _attended_pairs(shape, inputs) * shape.attention_width
    skipped = 0 if shape.decoder_layers or shape.mean_pooling else (inputs - predictions) * (projection + feed_forward)
    return 2 * (inputs * per_token + attention - skipped)


def decoder_flops(shape: Shape, inputs: int, targets: int) -> int:
    projection, feed_forward = _matrix_sizes(shape)
    layer = 6 * projection + feed_forward + 2 * (targets + inputs) * shape.attention_width
    return 2 * targets * (shape.decoder_layers * layer + shape.width * shape.vocabulary)


def _attended_pairs(shape: Shape, inputs: int) -> int:
    """Return the pairs of a query and a key that it sees, summed over the encoder's layers."""
    too_far = max(0, inputs - shape.window - 1)  # the keys that the first query of a local layer does not see
    return shape.encoder_layers * inputs**2 - shape.local_layers * too_far * (too_far + 1)


def _matrix_sizes(shape: Shape) -> tuple[int, int]:
    """Return the parameters of one attention projection, and of a whole feed-forward layer."""
    return shape.width * shape.attention_width, shape.width * shape.feed_forward * (3 if shape.gated else 2)
