"""Converts the params.yaml of the Cerebras Model Zoo's T5 (release 1.7) into the sections of a recipe."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from spanloom.compat.job import ALWAYS_RESUMES
from spanloom.errors import InputError, suggest
from spanloom.recipe.document import Document, Keys, read_document
from spanloom.settings import Natural

T = TypeVar("T")
_SECTIONS = ("train_input", "eval_input", "model", "optimizer", "runconfig")
_IGNORED_KEYS_BY_REASON = {
    "data is memory-mapped, so there are no loader processes": "num_workers prefetch_factor persistent_workers",
    "the whole corpus is shuffled, in an order that runconfig.seed fixes": "shuffle shuffle_seed shuffle_buffer",
    "no compute is spent on padding, so this is always on": "enable_vts",
    "no compute is spent on padding": "buckets",
    "every batch is full": "drop_last",
    "the vocabulary size and the 100 sentinels come from the corpus": "src_vocab_size tgt_vocab_size extra_ids",
    "the special tokens are T5's": "oov_token sos_token eos_token pad_token input_pad_id labels_pad_id",
    "it is derived from src_max_sequence_length": "tgt_max_sequence_length",
    "all documents of a shard are joined": "num_documents_to_concatenate",
    "relative positions have no limit": "src_max_position_embeddings tgt_max_position_embeddings",
    "the loss is always the mean over real target tokens": "lm_loss_weight mlm_loss_scaling",
    "bf16 is used where it is native, and fp16 never": "mixed_precision use_bfloat16 loss_scaling_factor",
    "loss, perplexity and token accuracy are always reported": "compute_eval_metrics",
    "the loss is always logged, and checked to be finite": "save_losses check_loss_values",
    "these summaries are unsupported": "show_debug_metrics enable_summaries",
    ALWAYS_RESUMES: "autoload_last_checkpoint",
    "the initial weights are derived from the seed, and are not saved": "save_initial_checkpoint",
    "it belongs to another optimizer": "correct_bias weight_decay_rate weight_decay beta1 beta2",
    "weights are initialized as in t5x": "use_transformer_initialization",
    "one dropout rate applies wherever T5 has dropout": (
        "relu_dropout_rate use_dropout_outside_residual_path use_pre_encoder_decoder_dropout"
    ),
    "Adafactor's constants are T5's": "eps1 eps2 clip_threshold decay_rate",
    "the length of the run is max_steps or num_epochs": "steps_per_epoch",
    "hardware.devices or torchrun starts the processes": "enable_distributed",
}
_IGNORE_REASONS = {key: reason for reason, keys in _IGNORED_KEYS_BY_REASON.items() for key in keys.split()}
# Any other value would mean a different model or algorithm, so it is rejected.
_FIXED_VALUES: dict[str, Any] = {
    **{f"{section}.data_processor": "T5DynamicDataProcessor" for section in ("train_input", "eval_input")},
    **{f"{section}.do_lower": False for section in ("train_input", "eval_input")},
    "model.position_embedding_type": "relative",
    "model.share_encoder_decoder_embedding": True,
    "model.use_projection_bias_in_attention": False,
    "model.use_ffn_bias": False,
    "model.use_pre_encoder_decoder_layer_norm": False,
    **{f"optimizer.{key}": False for key in ("relative_step", "warmup_init", "disable_lr_steps_reset")},
}
_RENAMED_SIZES = {"encoder_num_hidden_layers": "num_layers", "decoder_num_hidden_layers": "num_decoder_layers"}
_SIZE_KEYS = ("d_model", "d_ff", "d_kv", "num_heads", *_RENAMED_SIZES, "relative_attention_num_buckets")
_GATED_ACTIVATIONS = {"geglu": "gated-gelu", "reglu": "gated-relu", "swiglu": "gated-silu"}


@dataclass
class Params:
    """A params.yaml that is read by dotted keys, and remembers which keys were used."""

    document: Document
    root: Keys = ()  # The top-level key that --config selects, if any.
    used: set[Keys] = field(default_factory=set)

    @classmethod
    def read(cls, path: Path, config: str | None) -> "Params":
        if not path.is_file():
            raise InputError(f"There is no file {path}.")
        params = cls(read_document(path), (config,) if config else ())
        if config and config not in params.document.values:
            raise InputError(f"--config: {path} has no key {config!r}. {suggest(config, params.document.values)}")
        for section in _SECTIONS:
            value = params.peek(section)
            if value is None and section not in ("eval_input", "optimizer"):
                raise params.error(section, f"this section is required. The five are {', '.join(_SECTIONS)}.")
            if not isinstance(value, dict | None):
                raise params.error(section, "write one section of `key: value` pairs here, with no dashes.")
        for key, supported in _FIXED_VALUES.items():
            if params.get(key, type(supported), supported) != supported:
                raise params.error(key, f"Spanloom's T5 supports only {supported} here.")
        return params

    def peek(self, key: str) -> Any:
        """Return the raw value, or None, without marking the key as used."""
        value: Any = self.document.values
        for part in (*self.root, *key.split(".")):
            if isinstance(value, list) and part.isdecimal():
                value = value[int(part)]
            else:
                value = value.get(part) if isinstance(value, dict) else None
        return value

    def get(self, key: str, value_type: type[T], default: T | None = None) -> T:
        """Return the validated value, and mark the key as used. Without a `default`, the key is required."""
        self.used.add(tuple(key.split(".")))
        value = self.peek(key)
        if value is None:
            if default is None:
                raise self.error(key, "this key is required.")
            return default
        try:
            return TypeAdapter(value_type).validate_python(value)
        except ValidationError as error:
            problem = error.errors()[0]["msg"].partition(", unable")[0]
            raise self.error(key, f"{problem}; this is {value!r:.60}.") from None

    def get_any(self, section: str, synonyms: list[str], value_type: type[T], default: T | None = None) -> T:
        """Like `get`, for the first of the synonyms that the section has."""
        keys = [f"{section}.{name}" for name in synonyms]
        return self.get(next((key for key in keys if self.peek(key) is not None), keys[0]), value_type, default)

    def error(self, key: str, problem: str) -> InputError:
        return self.document.error((*self.root, *key.split(".")), problem)

    def ignored(self) -> dict[str, str]:
        """Return each unused key with the reason why it is ignored."""
        return dict(self._unused((), self.document.values[self.root[0]] if self.root else self.document.values))

    def _unused(self, keys: Keys, value: Any) -> Iterator[tuple[str, str]]:
        if keys in self.used:
            return
        if keys and keys[-1] in _IGNORE_REASONS:
            yield ".".join(keys), _IGNORE_REASONS[keys[-1]]
        elif isinstance(value, dict | list):
            for key, child in value.items() if isinstance(value, dict) else enumerate(value):
                yield from self._unused((*keys, str(key)), child)
        elif keys[0] == "eval_input":
            yield ".".join(keys), "evaluation uses the training settings"
        else:
            yield ".".join(keys), "it is unknown, or has no effect with these settings"


def model_section(params: Params) -> dict[str, Any]:
    sizes = {key: params.get(f"model.{key}", int) for key in _SIZE_KEYS if params.peek(f"model.{key}")}
    activation = params.get("model.encoder_nonlinearity", str, "relu")
    if params.get("model.decoder_nonlinearity", str, activation) != activation:
        raise params.error("model.decoder_nonlinearity", "this must equal encoder_nonlinearity.")
    return {
        "preset": "t5-small",
        **{_RENAMED_SIZES.get(key, key): size for key, size in sizes.items()},
        "feed_forward_proj": _GATED_ACTIVATIONS.get(activation, activation),
        "norm": "rms" if params.get("model.use_t5_layer_norm", bool, True) else "layer",
        "layer_norm_epsilon": params.get("model.layer_norm_epsilon", float, 1e-5),
        "tie_word_embeddings": params.get("model.share_embedding_weights", bool, True),
        "dropout_rate": params.get("model.dropout_rate", float, 0.1),
    }


def task_section(params: Params) -> dict[str, Any]:
    length = params.get("train_input.src_max_sequence_length", int, 512)
    documents = "joined" if params.get("train_input.pack_sequences", bool, False) else "apart"
    return {"objective": "span_corruption", "input_length": length, "documents": documents}


def train_section(params: Params) -> dict[str, Any]:
    if params.peek("runconfig.num_epochs") and not params.peek("runconfig.max_steps"):
        train: dict[str, Any] = {"epochs": params.get("runconfig.num_epochs", float)}
    else:
        train = {"steps": params.get_any("runconfig", ["max_steps", "num_steps"], int)}
    train["batch_size"] = params.get("train_input.batch_size", int) * params.get("optimizer.grad_accum_steps", int, 1)
    train |= {"optimizer": _optimizer(params), "learning_rate": _learning_rate(params)}
    for name, key in (("clip_norm", "optimizer.max_gradient_norm"), ("label_smoothing", "model.label_smoothing")):
        if value := params.get(key, float, 0.0):
            train[name] = value
    return train


def interval_sections(params: Params, mode: str, train: dict[str, Any]) -> dict[str, Any]:
    """Return the sections that say when to evaluate, save checkpoints and log."""
    sections: dict[str, Any] = {"evaluate": {"select": "last"}}
    batch_size = params.get("eval_input.batch_size", int, train["batch_size"])
    if steps := params.get("runconfig.eval_steps", int, 0):
        sections["evaluate"]["limit"] = steps * batch_size
    if mode == "train" and "steps" in train:  # The last step is always validated, and in this mode no other is.
        sections["evaluate"]["every"] = train["steps"]
    for name, key in (("checkpoints", "runconfig.checkpoint_steps"), ("log", "runconfig.log_steps")):
        if steps := params.get(key, int, 0):
            sections[name] = {"every": steps}
    return sections


def _optimizer(params: Params) -> dict[str, Any]:
    name = params.get("optimizer.optimizer_type", str).lower()
    if name == "adafactor":
        return {"name": name, "scale_parameter": params.get("optimizer.scale_parameter", bool, True)}
    if name not in ("adam", "adamw"):
        raise params.error("optimizer.optimizer_type", "Spanloom supports AdamW, Adam and Adafactor.")
    if name == "adamw" and not params.get("optimizer.correct_bias", bool, False):
        name = "bert_adam"  # This is AdamW without bias correction.
    defaults = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-6}
    constants = {key: params.get(f"optimizer.{key}", float, default) for key, default in defaults.items()}
    weight_decay = params.get_any("optimizer", ["weight_decay_rate", "weight_decay"], float, 0.0)
    return {"name": name, **constants, "weight_decay": weight_decay}


def _learning_rate(params: Params) -> Any:
    key = "optimizer.learning_rate"
    value = params.peek(key)
    if isinstance(value, list):
        return [_schedule_stage(params, f"{key}.{index}") for index in range(len(value))]
    return _schedule_stage(params, key) if isinstance(value, dict) else params.get(key, float)


def _schedule_stage(params: Params, stage: str) -> dict[str, Any]:
    kind = params.get(f"{stage}.scheduler", str).lower().removesuffix("lr")
    is_plain = params.get(f"{stage}.power", float, 1.0) == 1 and not params.get(f"{stage}.cycle", bool, False)
    if kind not in ("constant", "linear", "polynomial", "inversesquarerootdecay", "cosinedecay") or not is_plain:
        supported = "Constant, Linear, InverseSquareRootDecay and CosineDecay"
        raise params.error(stage, f"Spanloom supports {supported}, with no power or cycle.")
    default_rate = 1.0 if kind == "inversesquarerootdecay" else None
    rate = params.get_any(stage, ["initial_learning_rate", "learning_rate", "base_lr"], float, default_rate)
    steps = params.get_any(stage, ["steps", "decay_steps"], int, 0)
    length = {"steps": steps} if steps else {}
    if kind == "constant":
        return {"peak": rate} | length
    if kind == "inversesquarerootdecay":
        warmup = max(1, params.get(f"{stage}.warmup_steps", Natural, 1))
        peak = rate * params.get(f"{stage}.scale", float, 1.0) / math.sqrt(warmup)
        return {"schedule": "inverse_sqrt", "start": peak, "peak": peak, "warmup": warmup} | length
    end = params.get(f"{stage}.end_learning_rate", float)
    return {"schedule": "cosine" if kind == "cosinedecay" else "linear", "peak": rate, "end": end} | length
