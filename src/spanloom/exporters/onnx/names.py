"""The names that optimum and transformers.js expect of files, inputs and outputs."""

from spanloom.models.config import ModelConfig
from spanloom.models.heads.span import SpanHead
from spanloom.models.heads.table import CLASSIFIER_HEADS
from spanloom.models.padded import main_head

MODEL_FILE = "onnx/model.onnx"
ENCODER_FILE = "onnx/encoder_model.onnx"
DECODER_FILE = "onnx/decoder_model_merged.onnx"
USE_CACHE = "use_cache_branch"


def encoder_input_names(takes_types: bool) -> list[str]:
    return ["input_ids", "attention_mask", *["token_type_ids"] * takes_types]


def encoder_output_names(config: ModelConfig) -> list[str]:
    """Where there are several, each is one column of the head's logits."""
    classifier = config.heads.classifier
    if classifier and issubclass(CLASSIFIER_HEADS[classifier.kind], SpanHead):
        return ["start_logits", "end_logits"]
    return ["logits" if main_head(config) else "last_hidden_state"]


def cache_names(prefix: str, layers: int, *sides: str) -> list[str]:
    """Name a cache's tensors, layer by layer. The side "decoder" is self-attention, and "encoder" cross-attention."""
    return [f"{prefix}.{layer}.{side}.{role}" for layer in range(layers) for side in sides for role in ("key", "value")]
