"""`import bert`: the flags of Google's run_pretraining.py as a recipe, and that job carried out."""

import json
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from spanloom.compat.imported import absolute, checked, commented, reasons
from spanloom.errors import InputError, suggest
from spanloom.models.released import CONVERT_BERT
from spanloom.progress import Progress
from spanloom.runs.folder import RunFolder
from spanloom.runs.results import Results
from spanloom.storage.stores import is_url
from spanloom.tokenization.tokenizer import Tokenizer

TASK = "text"
# Those of run_pretraining.py, and then those of create_pretraining_data.py, whose work is done in training here.
_FLAGS: dict[str, Any] = {
    "bert_config_file": "",
    "input_file": "",
    "output_dir": "",
    "init_checkpoint": "",
    "max_seq_length": 128,
    "max_predictions_per_seq": 20,
    "do_train": False,
    "do_eval": False,
    "train_batch_size": 32,
    "eval_batch_size": 8,
    "learning_rate": 5e-5,
    "num_train_steps": 100_000,
    "num_warmup_steps": 10_000,
    "save_checkpoints_steps": 1000,
    "max_eval_steps": 100,
    "keep_checkpoint_max": 5,
} | {
    "vocab_file": "",
    "do_lower_case": True,
    "do_whole_word_mask": False,
    "masked_lm_prob": 0.15,
    "short_seq_prob": 0.1,
    "random_seed": 12345,
    "corpus": "",  # Spanloom's own
}
_TPU = ("use_tpu", "tpu_name", "tpu_zone", "gcp_project", "master", "num_tpu_cores", "iterations_per_loop")
_IGNORED = dict.fromkeys(_TPU, "it is for TensorFlow's TPUs") | {
    "dupe_factor": "masks are drawn anew in every epoch",
    "output_file": "no TFRecords are written",
}
_NO_TFRECORDS = (
    "TFRecords are not read. This command replaces create_pretraining_data.py, on the text that it was given:"
)


@dataclass(frozen=True)
class Imported:
    recipe: dict[str, Any]
    ignored: dict[str, str]  # flags, each with the reason
    corpus: dict[str, Any]  # the arguments of `build_corpus`; with no files if only TFRecords are known
    out: str  # a folder or a URL
    trains: bool

    @property
    def text(self) -> str:
        return commented(self.recipe, self._comments())

    def carry_out(self, progress: Progress) -> Results:
        from spanloom.api.evaluate import evaluate
        from spanloom.api.prepare import build_corpus
        from spanloom.api.run import run
        from spanloom.corpus.folder import PLAN

        if self.corpus["files"] and self.corpus["tokenizer"]:
            build_corpus(**self.corpus, progress=progress)
        elif not Path(self.corpus["out"], PLAN).is_file():
            raise InputError(
                f"{_NO_TFRECORDS} {self._corpus_command}. Or give that text as --input_file, with --vocab_file."
            )
        if self.trains:
            # Google's line is drawn anew through num_train_steps whenever that changes.
            return run(self.recipe, out=self.out, allow_change=["train.learning_rate.steps"], progress=progress)
        model, which = self._scored
        limit = self.recipe["evaluate"]["limit"]
        return evaluate(model, TASK, checkpoint=which, limit=limit, recipe=self.recipe, progress=progress)

    @property
    def _scored(self) -> tuple[str, str | None]:
        start = self.recipe["model"].get("from")
        return (start, None) if start and not RunFolder(Path(self.out)).exists else (str(self.out), "last")

    @property
    def _corpus_command(self) -> str:
        files, tokenizer = self.corpus["files"] or ["TEXT"], self.corpus["tokenizer"] or "vocab.txt"
        options = [word for key in ("documents", "normalizer", "out") for word in (f"--{key}", self.corpus[key])]
        return shlex.join(["spanloom", "corpus", *files, "--tokenizer", tokenizer, *options])

    def _comments(self) -> Iterator[str]:
        yield _NO_TFRECORDS
        yield f"  {self._corpus_command}"
        yield "Then save this as recipe.yaml and run the next; or add --run to the import."
        model, which = self._scored
        scoring = ["eval", model, TASK, *(["--checkpoint", which] if which else []), "--recipe", "recipe.yaml"]
        scoring += ["--limit", str(self.recipe["evaluate"]["limit"])]
        training = ["run", "recipe.yaml", "--out", str(self.out)]
        yield f"  {shlex.join(['spanloom', *(training if self.trains else scoring)])}"
        yield "Scores are of held-out text, where Google's are of the training files, and accuracies are in percent."
        yield "TFRecords hide their masking: give --do_whole_word_mask and the like, if they were made with those."
        yield from reasons(self.ignored)


def import_bert(words: Sequence[str]) -> Imported:
    given, ignored = _parsed(words)
    flags = _FLAGS | given
    for flag in (flag for flag in ("bert_config_file", "output_dir") if not flags[flag]):
        raise InputError(f"--{flag} is needed, as it is for run_pretraining.py.")
    if not flags["do_train"] and not flags["do_eval"]:
        raise InputError("Give --do_train, --do_eval or both.")
    out = flags["output_dir"].rstrip("/") if is_url(flags["output_dir"]) else str(absolute(flags["output_dir"]))
    files = [name for name in flags["input_file"].split(",") if name]
    is_text = bool(flags["vocab_file"]) and not any(re.search(r"tf_?(record|example)", name, re.I) for name in files)
    if files and not is_text:
        ignored["--input_file"] = (
            "it names TFRecords" if flags["vocab_file"] else "it is taken for TFRecords without --vocab_file"
        )
    if "do_lower_case" in given and Path(flags["vocab_file"]).is_file():
        _check_case(Path(flags["vocab_file"]), flags["do_lower_case"])
    elif "do_lower_case" in given:
        ignored["--do_lower_case"] = "the corpus's tokenizer decides that"
    corpus = {
        "files": [name if "://" in name else str(absolute(name)) for name in files] if is_text else [],
        "tokenizer": flags["vocab_file"] and str(absolute(flags["vocab_file"])),
        "documents": "paragraph",
        "normalizer": "line-sentences",
        "out": str(absolute(flags["corpus"] or f"{out.rpartition('/')[2] if is_url(out) else out}-corpus")),
    }
    steps = flags["num_train_steps"]
    task = {"corpus": corpus["out"], "objective": "masked_lm", "input_length": flags["max_seq_length"]}
    task |= {"max_predictions": flags["max_predictions_per_seq"], "whole_word": flags["do_whole_word_mask"]}
    recipe = {
        "model": _model(flags, out, ignored),
        "seed": flags["random_seed"],
        "tasks": {TASK: task | {key: flags[key] for key in ("masked_lm_prob", "short_seq_prob")}},
        "train": {
            "steps": steps,
            "batch_size": flags["train_batch_size"],
            "optimizer": "bert_adam",
            "learning_rate": {
                "schedule": "bert",
                "peak": flags["learning_rate"],
                "warmup": flags["num_warmup_steps"],
                "steps": steps,
            },
            "clip_norm": 1,
        },
        "evaluate": {"every": steps, "limit": flags["max_eval_steps"] * flags["eval_batch_size"], "select": "last"},
        "checkpoints": {
            "every": flags["save_checkpoints_steps"],
            "keep": {"last": flags["keep_checkpoint_max"] or steps},
        },
    }
    return Imported(checked(recipe, "These flags"), ignored, corpus, out, flags["do_train"])


def _check_case(listing: Path, lowercase: bool) -> None:
    tokenizer = Tokenizer.load(listing)
    if tokenizer.folds_case != lowercase:
        settings = json.dumps({"do_lower_case": lowercase})
        raise InputError(
            f"{listing} is taken to be {'uncased' if tokenizer.folds_case else 'cased'}, against --do_lower_case. If "
            f"the flag is right, write {settings} into a tokenizer_config.json beside it, which every command reads."
        )


def _model(flags: dict[str, Any], out: str, ignored: dict[str, str]) -> dict[str, Any]:
    start = flags["init_checkpoint"]
    if start and (start.startswith(f"{flags['output_dir'].rstrip('/')}/") or absolute(start).is_relative_to(out)):
        ignored["--init_checkpoint"] = "a run always goes on from its newest whole checkpoint"
    elif start:
        # A run of Spanloom's keeps what was DIR/model.ckpt-STEP as DIR/checkpoints/STEP.
        own = re.sub(r"model\.ckpt-(\d+)$", r"checkpoints/\1", start)
        if ".ckpt" in own or Path(f"{start}.index").exists():
            raise InputError(f"--init_checkpoint {start} is a TensorFlow checkpoint, which is not read. {CONVERT_BERT}")
        ignored["--bert_config_file"] = "the checkpoint has its own, and its weights start a new run at step 0"
        return {"from": str(absolute(own)) if not is_url(own) and (own != start or Path(own).exists()) else own}
    return {"config": str(absolute(flags["bert_config_file"]))}


def _parsed(words: Sequence[str]) -> tuple[dict[str, Any], dict[str, str]]:
    """As absl reads them: `--name=value`, `--name value`, and for a switch `--name` or `--noname`."""
    given, ignored, pending = {}, {}, list(words)
    known = _FLAGS | dict.fromkeys(_IGNORED, "") | {"use_tpu": False}
    while pending:
        word = pending.pop(0)
        name, has_value, value = word.lstrip("-").partition("=")
        if isinstance(known.get(name[2:]), bool) and name.startswith("no") and not has_value:
            name, has_value, value = name[2:], "=", "false"
        if not word.startswith("-") or name not in known:
            raise InputError(
                f"run_pretraining.py has no flag {word}. {suggest(word, [f'--{x}' for x in known], 0)}".strip()
            )
        if not has_value:
            follows = bool(pending) and not pending[0].startswith("--")
            if not follows and not isinstance(known[name], bool):
                raise InputError(f"--{name} needs a value.")
            value = pending.pop(0) if follows else "true"
        if name in _IGNORED:
            ignored[f"--{name}"] = _IGNORED[name]
            continue
        try:
            given[name] = TypeAdapter(type(known[name])).validate_python(value)
        except ValidationError:
            raise InputError(f"--{name} can't be {value!r}. Its default is {known[name]}.") from None
    return given, ignored
