"""Implements `import bert`: converts the flags of Google's run_pretraining.py into a recipe, and can run it."""

import argparse
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from spanloom.api.prepare import build_corpus
from spanloom.compat.job import ALWAYS_RESUMES, TASK, ImportedJob, absolute_path, check_recipe, format_command
from spanloom.corpus.folder import PLAN_FILE
from spanloom.errors import InputError, suggest
from spanloom.models.released import CONVERT_BERT
from spanloom.progress import Progress
from spanloom.runs.folder import RunFolder
from spanloom.storage.stores import is_url
from spanloom.tokenization.tokenizer import Tokenizer

_TPU_FLAGS = ("use_tpu", "tpu_name", "tpu_zone", "gcp_project", "master", "num_tpu_cores", "iterations_per_loop")
_IGNORE_REASONS = dict.fromkeys(_TPU_FLAGS, "it is for TensorFlow's TPUs")
_IGNORE_REASONS |= {"dupe_factor": "new masks are drawn in every epoch", "output_file": "no TFRecords are written"}
_NO_TFRECORDS = "TFRecords are not read. Instead of create_pretraining_data.py, run this on the same text:"


class _Flags(BaseModel):
    """The flags of run_pretraining.py, with its defaults."""

    bert_config_file: str = ""
    input_file: str = ""
    output_dir: str = ""
    init_checkpoint: str = ""
    max_seq_length: int = 128
    max_predictions_per_seq: int = 20
    do_train: bool = False
    do_eval: bool = False
    train_batch_size: int = 32
    eval_batch_size: int = 8
    learning_rate: float = 5e-5
    num_train_steps: int = 100_000
    num_warmup_steps: int = 10_000
    save_checkpoints_steps: int = 1000
    max_eval_steps: int = 100
    keep_checkpoint_max: int = 5
    # These are from create_pretraining_data.py, whose work Spanloom does during training.
    vocab_file: str = ""
    do_lower_case: bool = True
    do_whole_word_mask: bool = False
    masked_lm_prob: float = 0.15
    short_seq_prob: float = 0.1
    random_seed: int = 12345
    corpus: str = ""  # Spanloom adds this flag for the corpus folder.


class BertJob(ImportedJob):
    ALLOWED_CHANGES = ("train.learning_rate.steps",)  # Google's script recomputes the decay if num_train_steps changes.

    def _prepare_corpus(self, progress: Progress) -> None:
        if self.corpus["files"] and self.corpus["tokenizer"]:
            build_corpus(**self.corpus, progress=progress)
        elif not Path(self.corpus["out"], PLAN_FILE).is_file():
            raise InputError(f"{_NO_TFRECORDS} {self._corpus_command()}. Or give it as --input_file with --vocab_file.")

    def _corpus_command(self) -> str:
        files = self.corpus["files"] or ["TEXT"]  # There are no files if --input_file names TFRecords.
        options = [word for key in ("documents", "normalizer", "out") for word in (f"--{key}", self.corpus[key])]
        return format_command("corpus", *files, "--tokenizer", self.corpus["tokenizer"] or "vocab.txt", *options)

    def _instructions(self) -> Iterator[str]:
        yield _NO_TFRECORDS
        yield f"  {self._corpus_command()}"
        yield "Then save this as recipe.yaml and run the next command, or add --run to the import."
        yield f"  {self._run_command()}"
        yield "Spanloom scores held-out text, while Google's script scores the training files. Accuracy is in percent."
        yield "TFRecords do not record how they were masked, so repeat flags such as --do_whole_word_mask here."


def import_bert(arguments: Sequence[str]) -> BertJob:
    flags, ignored = _parse_flags(arguments)
    for name in ("bert_config_file", "output_dir"):
        if not getattr(flags, name):
            raise InputError(f"--{name} is required, as it is for run_pretraining.py.")
    if not flags.do_train and not flags.do_eval:
        raise InputError("Give --do_train, --do_eval or both.")
    out = flags.output_dir.rstrip("/") if is_url(flags.output_dir) else absolute_path(flags.output_dir)
    files = [name for name in flags.input_file.split(",") if name]
    if files and not flags.vocab_file:
        ignored["--input_file"] = "without --vocab_file it is assumed to name TFRecords"
    elif any(re.search(r"tf_?(record|example)", name, re.IGNORECASE) for name in files):
        ignored["--input_file"] = "it names TFRecords"
    if "do_lower_case" in flags.model_fields_set:
        if Path(flags.vocab_file).is_file():
            _check_casing(Path(flags.vocab_file), flags.do_lower_case)
        else:
            ignored["--do_lower_case"] = "the corpus's tokenizer decides that"
    text_files = [] if "--input_file" in ignored else files
    corpus = {
        "files": [name if "://" in name else absolute_path(name) for name in text_files],
        "tokenizer": flags.vocab_file and absolute_path(flags.vocab_file),
        "documents": "paragraph",
        "normalizer": "line-sentences",
        "out": absolute_path(flags.corpus or f"{out.rpartition('/')[2] if is_url(out) else out}-corpus"),
    }
    task = {"corpus": corpus["out"], "objective": "masked_lm", "input_length": flags.max_seq_length}
    task |= {"max_predictions": flags.max_predictions_per_seq, "whole_word": flags.do_whole_word_mask}
    task |= {"masked_lm_prob": flags.masked_lm_prob, "short_seq_prob": flags.short_seq_prob}
    steps = flags.num_train_steps
    schedule = {"schedule": "bert", "peak": flags.learning_rate, "warmup": flags.num_warmup_steps, "steps": steps}
    train = {"steps": steps, "batch_size": flags.train_batch_size}
    model = _model_section(flags, out, ignored)
    recipe = {
        "model": model,
        "seed": flags.random_seed,
        "tasks": {TASK: task},
        "train": train | {"optimizer": "bert_adam", "learning_rate": schedule, "clip_norm": 1},
        "evaluate": {"every": steps, "limit": flags.max_eval_steps * flags.eval_batch_size, "select": "last"},
        "checkpoints": {"every": flags.save_checkpoints_steps, "keep": {"last": flags.keep_checkpoint_max or steps}},
    }
    check_recipe(recipe, "These flags")
    checkpoint = None if RunFolder(Path(out)).exists else model.get("from")  # Score the run, once there is one.
    return BertJob(recipe, ignored, corpus, out, flags.do_train, checkpoint)


def _check_casing(vocab: Path, do_lower_case: bool) -> None:
    if Tokenizer.load(vocab).folds_case != do_lower_case:
        config = json.dumps({"do_lower_case": do_lower_case})
        raise InputError(
            f"{vocab} is treated as {'cased' if do_lower_case else 'uncased'}, which contradicts --do_lower_case. If "
            f"the flag is right, write {config} into a tokenizer_config.json beside it, which every command reads."
        )


def _model_section(flags: _Flags, out: str, ignored: dict[str, str]) -> dict[str, Any]:
    """Return the recipe's `model`, and add the flag that it does not use to `ignored`."""
    initial = flags.init_checkpoint
    out_prefix = f"{flags.output_dir.rstrip('/')}/"
    if initial and (initial.startswith(out_prefix) or Path(absolute_path(initial)).is_relative_to(out)):
        ignored["--init_checkpoint"] = ALWAYS_RESUMES
    elif initial:
        # Google's DIR/model.ckpt-STEP is DIR/checkpoints/STEP in a Spanloom run.
        source = re.sub(r"model\.ckpt-(\d+)$", r"checkpoints/\1", initial)
        if ".ckpt" in source or Path(f"{initial}.index").exists():
            raise InputError(f"--init_checkpoint {initial} is an unsupported TensorFlow checkpoint. {CONVERT_BERT}")
        ignored["--bert_config_file"] = "the checkpoint has a config, and its weights start a new run at step 0"
        is_local = not is_url(source) and (source != initial or Path(source).exists())
        return {"from": absolute_path(source) if is_local else source}
    return {"config": absolute_path(flags.bert_config_file)}


def _parse_flags(arguments: Sequence[str]) -> tuple[_Flags, dict[str, str]]:
    """Return the flags, and the ignored ones with their reasons. As in absl, -name and --noname are accepted too."""
    defaults = _Flags().model_dump() | dict.fromkeys(_IGNORE_REASONS, "") | {"use_tpu": False}
    switches = [name for name, default in defaults.items() if isinstance(default, bool)]
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for name in defaults:
        parser.add_argument(f"--{name}", nargs="?", const="true" if name in switches else None)
    negations = {f"--no{name}": f"--{name}=false" for name in switches}
    arguments = [re.sub(r"^-+(?=[a-z])", "--", argument) for argument in arguments]
    namespace, unknown = parser.parse_known_args([negations.get(argument, argument) for argument in arguments])
    if unknown:
        hint = suggest(unknown[0], [f"--{name}" for name in defaults], 0)
        raise InputError(f"run_pretraining.py has no flag {unknown[0]}. {hint}".strip())
    values = vars(namespace)
    for name, value in values.items():
        if value is None:
            raise InputError(f"--{name} needs a value.")
    try:
        return _Flags(**values), {f"--{name}": _IGNORE_REASONS[name] for name in values if name in _IGNORE_REASONS}
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        raise InputError(f"--{name} can't be {values[name]!r}. Its default is {defaults[name]}.") from None
