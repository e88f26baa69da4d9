"""Describes T5 to CTranslate2."""

from typing import Any

import numpy as np
from ctranslate2.specs import Activation, TransformerSpec

from spanloom.models.ctranslate2_layers import ACTIVATIONS, set_linear, set_norm
from spanloom.models.t5.model import T5, Attention, FeedForward, Stack
from spanloom.tasks.examples import TEXT

_ACTIVATIONS = ACTIVATIONS | {"gelu-tanh": Activation.GELUTanh}


def spec(model: T5) -> Any:
    config = model.config
    model_spec = TransformerSpec.from_config(
        (config.num_layers, config.shape.decoder_layers),
        config.num_heads,
        activation=_ACTIVATIONS[model.encoder.blocks[0].feed_forward.activation],
        ffn_glu=config.shape.gated,
        relative_attention_bias=True,
        rms_norm=config.norm == "rms",
    )
    model_spec.config.layer_norm_epsilon = config.layer_norm_epsilon
    model_spec.encoder.embeddings[0].weight = model.embedding.weight
    model_spec.decoder.embeddings.weight = model.embedding.weight
    _set_stack(model_spec.encoder, model.encoder)
    _set_stack(model_spec.decoder, model.decoder)
    for layer_spec, block in zip(model_spec.decoder.layer, model.decoder.blocks, strict=True):
        attention = block.cross_attention
        set_linear(layer_spec.attention.linear[0], attention.q)
        set_linear(layer_spec.attention.linear[1], attention.k, attention.v)
        _set_rest_of_attention(layer_spec.attention, attention)
    model_spec.decoder.projection.weight, _ = model.head(TEXT).output_layer()
    # The scale does not follow from the tie. A wrong one keeps greedy outputs, but not scores, beams or samples.
    if config.scale_decoder_outputs:
        model_spec.decoder.scale_outputs = config.d_model**-0.5
    return model_spec


def _set_stack(stack_spec: Any, stack: Stack) -> None:
    stack_spec.scale_embeddings = False
    set_norm(stack_spec.layer_norm, stack.norm)
    for layer_spec, block in zip(stack_spec.layer, stack.blocks, strict=True):
        attention = block.self_attention
        set_linear(layer_spec.self_attention.linear[0], attention.q, attention.k, attention.v)
        _set_rest_of_attention(layer_spec.self_attention, attention)
        bias = block.bias or stack.bias
        assert bias is not None
        layer_spec.self_attention.relative_attention_bias = bias.weight
        layer_spec.self_attention.relative_attention_max_distance = np.int32(bias.max_distance)
        _set_feed_forward(layer_spec.ffn, block.feed_forward)


def _set_rest_of_attention(attention_spec: Any, attention: Attention) -> None:
    attention_spec.queries_scale = 1.0
    set_linear(attention_spec.linear[-1], attention.o)
    set_norm(attention_spec.layer_norm, attention.norm)


def _set_feed_forward(feed_forward_spec: Any, feed_forward: FeedForward) -> None:
    set_linear(feed_forward_spec.linear_0, feed_forward.wi)
    if feed_forward.wi_linear is not None:
        set_linear(feed_forward_spec.linear_0_noact, feed_forward.wi_linear)
    set_linear(feed_forward_spec.linear_1, feed_forward.wo)
    set_norm(feed_forward_spec.layer_norm, feed_forward.norm)
