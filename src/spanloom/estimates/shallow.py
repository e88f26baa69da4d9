"""A model with a few of the real one's layers, which is timed in its place."""

import numpy as np
import torch

from spanloom.models.config import ModelConfig
from spanloom.models.layers import Embedding
from spanloom.models.model import Model
from spanloom.models.weights import allocate_empty
from spanloom.planning.flops import training_flops
from spanloom.planning.tuned_flops import has_own_output_matrix
from spanloom.tasks.examples import Example

_MICRO_BATCH_FLOPS = 6e10  # about half a second on two cores
_RANDOM_ROWS = 256


def shallow_config(config: ModelConfig, encoder_layers: int) -> ModelConfig:
    """An encoder-decoder keeps one layer of each. An encoder needs more, as its last does less work than the others."""
    layers = 1 if config.shape.decoder_layers else min(encoder_layers, config.shape.encoder_layers)
    return config.changed(**dict.fromkeys(config.layer_keys, layers), tuning=config.tuning.for_any_depth())


def tokens_to_time(config: ModelConfig) -> int:
    """Return the size of the largest micro-batch that is quick to time."""
    example = Example(np.zeros(64, np.int64), np.zeros(0, np.int64))
    return int(_MICRO_BATCH_FLOPS / training_flops(config.shape, example) * len(example.input))


@torch.no_grad()
def model_to_time(config: ModelConfig, device: torch.device) -> Model:
    """Return a model whose matrices repeat a few random rows, since drawing them all would take seconds."""
    model = allocate_empty(config, device)
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.fill_(0.1)
            continue
        rows = 0.02 * torch.randn(_RANDOM_ROWS, *parameter.shape[1:], generator=generator).to(device)
        for part in parameter.split(_RANDOM_ROWS):
            part.copy_(rows[: len(part)])
    is_tied = not has_own_output_matrix(config) and (config.shape.decoder_layers or config.heads.masked_lm)
    # A lookup has no FLOPs, so the time for its gradient would be charged to the few layers.
    for embedding in [module for module in model.modules() if isinstance(module, Embedding)]:
        if is_tied:  # It still trains as the output layer.
            embedding.register_forward_hook(lambda _, ids, rows: rows.detach().requires_grad_(rows.requires_grad))
        else:
            embedding.requires_grad_(False)
    return model
