"""The models and batches that the tests of LoRA and freezing share."""

import numpy as np
import torch

from spanloom.models.config import Heads
from spanloom.models.lora import LORA_B
from spanloom.models.tuning_settings import Tuning
from spanloom.models.weights import fresh_model, named_tensors
from spanloom.tasks.examples import Example, HeadTargets
from tests.helpers import CPU, TINY, TINY_1_1, TINY_ENCODERS, mixed_examples

LABELS = Heads(classifier={"kind": "label", "labels": list("abc")})
FAMILIES = {"t5": TINY, "t5-1.1": TINY_1_1, "umt5": TINY_1_1.changed(model_type="umt5")} | {
    name: config.changed(vocab_size=128, heads=LABELS) for name, config in TINY_ENCODERS.items()
}


def tuned_model(config, **tuning):
    """Return a model whose adapters, unlike new ones, change its outputs."""
    model = fresh_model(config.changed(tuning=Tuning(**tuning)), 0, CPU)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in named_tensors(model).items():
        if name.endswith(LORA_B):
            tensor.data.normal_(0, 0.05, generator=generator)
    return model


def examples_for(config, count=5):
    examples = mixed_examples(count, longest=(20, 6))
    if config.shape.decoder_layers:
        return examples
    targets = [{"classifier": HeadTargets(np.array([0]), np.array([index % 3]))} for index in range(count)]
    return [Example(example.input + 3, head_targets=target) for example, target in zip(examples, targets, strict=True)]
