"""Describes BERT, RoBERTa and DistilBERT to CTranslate2."""

from typing import Any

import torch
import torch.nn.functional as F
from ctranslate2.specs import Activation, EmbeddingsMerge, TransformerEncoderModelSpec, TransformerEncoderSpec

from spanloom.models.bert.mean_pooling import MeanPooledBert, with_averaging_layer
from spanloom.models.bert.model import BertEncoder, Layer
from spanloom.models.ctranslate2_layers import ACTIVATIONS, set_linear, set_norm
from spanloom.models.encoder import EncoderModel
from spanloom.models.tensor_files import LazyTensors
from spanloom.models.weights import model_from_tensors, named_tensors

_POOLER_ACTIVATIONS = {torch.tanh: Activation.Tanh, F.relu: Activation.RELU}


def spec(model: EncoderModel) -> Any:
    """Return the spec of the encoder and its pooler. CTranslate2 has no heads."""
    if isinstance(model, MeanPooledBert):  # CTranslate2's pooler reads the first token too.
        tensors: LazyTensors = {name: tensor.detach for name, tensor in named_tensors(model).items()}
        plain = model_from_tensors(*with_averaging_layer(model.config, tensors), torch.device("cpu"))
        assert isinstance(plain, EncoderModel)
        return spec(plain.requires_grad_(False))
    encoder = model.encoder
    assert isinstance(encoder, BertEncoder) and encoder.positions is not None
    config = encoder.config
    embeddings = [embedding for embedding in (encoder.words, encoder.types) if embedding is not None]
    stack = TransformerEncoderSpec(
        config.num_hidden_layers,
        config.num_attention_heads,
        pre_norm=False,
        activation=ACTIVATIONS[config.hidden_act],
        layernorm_embedding=True,
        num_source_embeddings=len(embeddings),
        embeddings_merge=EmbeddingsMerge.ADD,
    )
    stack.scale_embeddings = False
    for embedding_spec, embedding in zip(stack.embeddings, embeddings, strict=True):
        embedding_spec.weight = embedding.weight
    stack.position_encodings.encodings = encoder.positions.weight[config.first_position :]
    set_norm(stack.layernorm_embedding, encoder.norm)
    for layer_spec, layer in zip(stack.layer, encoder.layers, strict=True):
        assert isinstance(layer, Layer)
        set_linear(layer_spec.self_attention.linear[0], layer.q, layer.k, layer.v)
        set_linear(layer_spec.self_attention.linear[1], layer.o)
        set_norm(layer_spec.self_attention.layer_norm, layer.attention_norm)
        set_linear(layer_spec.ffn.linear_0, layer.wi)
        set_linear(layer_spec.ffn.linear_1, layer.wo)
        set_norm(layer_spec.ffn.layer_norm, layer.output_norm)

    if model.pooler is None:
        model_spec = TransformerEncoderModelSpec(stack)
    else:
        activation = _POOLER_ACTIVATIONS[model.pooler.activation]
        model_spec = TransformerEncoderModelSpec(stack, pooling_layer=True, pooling_activation=activation)
        set_linear(model_spec.pooler_dense, model.pooler.dense)
    model_spec.config.layer_norm_epsilon = config.layer_norm_eps
    return model_spec
