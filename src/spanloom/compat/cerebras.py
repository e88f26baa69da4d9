"""Implements `import cerebras`: converts a job of the Cerebras Model Zoo's run.py into a recipe, and can run it."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spanloom.api.prepare import build_corpus
from spanloom.compat.cerebras_params import Params, interval_sections, model_section, task_section, train_section
from spanloom.compat.job import ALWAYS_RESUMES, TASK, ImportedJob, absolute_path, check_recipe, format_command
from spanloom.errors import InputError, suggest
from spanloom.models.architectures import ARCHITECTURES
from spanloom.progress import Progress
from spanloom.runs.folder import RunFolder
from spanloom.storage.files import expand_user
from spanloom.storage.manifest import combined_hash
from spanloom.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)
_MODES = ("train", "eval", "train_and_eval")
_MAX_ADDED_PIECES = 3  # Cerebras adds up to this many special tokens to a vocabulary file.


@dataclass(frozen=True)
class CerebrasJob(ImportedJob):
    tokenizer_note: str  # Says which tokenizer was chosen, and why.

    def _prepare_corpus(self, progress: Progress) -> None:
        if not self.trains:  # Report a missing model before the corpus is built.
            from spanloom.sources.model_source import find_model  # This imports torch, which is slow.

            if not self.checkpoint and not RunFolder(Path(self.out)).exists:
                raise InputError(f"{self.out} holds no run to score. Train first, or give --checkpoint_path.")
            find_model(self.checkpoint or self.out, None if self.checkpoint else "last")
        log.info("%s", self.tokenizer_note)
        formats = build_corpus(**self.corpus, progress=progress)["read_as"]
        if formats != ["pieces"]:
            log.warning("Cerebras prepares SentencePiece pieces, but the data was read as: %s.", ", ".join(formats))

    def _instructions(self) -> Iterator[str]:
        options = ["--validation", *self.corpus["validation"]] if self.corpus["validation"] else []
        if self.corpus.get("held_out"):
            options += ["--held-out", "1"]
        options += ["--tokenizer", self.corpus["tokenizer"], "--keep-duplicates", "--out", self.corpus["out"]]
        yield "Save this as recipe.yaml and run these commands, or add --run to the import."
        yield f"  {format_command('corpus', *self.corpus['files'], *options)}"
        yield f"  {self._run_command()}"
        yield self.tokenizer_note
        yield "Examples use T5's format: the input has an end token, and the decoder starts from the padding id."


def import_cerebras(
    params_file: str,
    mode: str,
    model_dir: str | None,
    checkpoint_path: str | None,
    config: str | None,
    cpu: bool,
    tokenizer: str | None,
    ignored_flags: dict[str, str],
) -> CerebrasJob:
    """Convert run.py's flags and params file. As in run.py, paths in the file are relative to the current folder."""
    if mode not in _MODES:
        raise InputError(f"--mode can't be {mode!r}. {suggest(mode, _MODES)}")
    params = Params.read(expand_user(params_file), config)
    # Read these two keys even if flags override them, so that they are not reported as ignored.
    default_model_dir = params.get("runconfig.model_dir", str, "./model_dir")
    default_checkpoint = params.get("runconfig.checkpoint_path", str, "")
    out = absolute_path(model_dir or default_model_dir)
    checkpoint = checkpoint_path or default_checkpoint or None
    if checkpoint and checkpoint.endswith(".mdl"):
        raise InputError(
            f"{checkpoint} is a Cerebras checkpoint, which Spanloom can't read. Name a Spanloom checkpoint or a "
            "Hugging Face model; newer releases of the Model Zoo convert to the latter."
        )
    if checkpoint and Path(checkpoint).exists():
        checkpoint = absolute_path(checkpoint)
    tokenizer, reason = (tokenizer, "--tokenizer names it") if tokenizer else _choose_tokenizer(params)

    ignored = dict(ignored_flags)
    train_dirs = _data_folders(params, "train_input")
    eval_dirs = _data_folders(params, "eval_input") if params.peek("eval_input") else []
    corpus: dict[str, Any] = {"files": train_dirs, "validation": eval_dirs, "out": f"{out}-corpus"}
    if mode == "eval" and eval_dirs:  # Use a separate corpus, so that any data can be scored and only it is converted.
        corpus_out = f"{out}-eval-{combined_hash(eval_dirs)[:8]}"
        corpus = {"files": eval_dirs, "validation": [], "held_out": 1, "out": corpus_out}
    elif eval_dirs == train_dirs:
        corpus["validation"] = []
        ignored["eval_input.src_data_dir"] = "it is the training data, part of which is held out instead"
    corpus |= {"tokenizer": tokenizer, "keep_duplicates": True}

    model = model_section(params)
    train = train_section(params)
    if checkpoint and mode != "eval":
        if Path(checkpoint).is_relative_to(out):
            ignored["--checkpoint_path"] = ALWAYS_RESUMES
        else:
            model = {"from": checkpoint, "dropout_rate": model["dropout_rate"]}
            ignored["the model's sizes"] = "they come from the checkpoint, whose weights start a new run at step 0"
    seed = params.get("runconfig.seed", int, 0)
    task = {"corpus": corpus["out"]} | task_section(params)
    recipe = {"model": model, "seed": seed, "tasks": {TASK: task}, "train": train}
    recipe |= interval_sections(params, mode, train)
    if cpu:
        recipe["hardware"] = {"device": "cpu"}
    check_recipe(recipe, params_file)
    tokenizer_note = f"The tokenizer is {tokenizer}, because {reason}."
    return CerebrasJob(recipe, params.ignored() | ignored, corpus, out, mode != "eval", checkpoint, tokenizer_note)


def _data_folders(params: Params, section: str) -> list[str]:
    key = f"{section}.src_data_dir"
    folders = params.get(key, list[str]) if isinstance(params.peek(key), list) else [params.get(key, str)]
    return [absolute_path(folder) for folder in folders]


def _choose_tokenizer(params: Params) -> tuple[str, str]:
    """Return a tokenizer and the reason. Prefer the original SentencePiece model: only it splits new text the same."""
    vocab = Path(absolute_path(params.get("train_input.src_vocab_file", str)))
    lines = vocab.read_bytes().splitlines() if vocab.is_file() else []
    pieces = {line.split(b"\t")[0].decode(errors="replace") for line in lines}
    for model in sorted(vocab.parent.glob("*.model"), key=lambda path: (path.name != "spiece.model", path)):
        with suppress(InputError):
            if len(pieces - set(Tokenizer.load(model).pieces)) <= _MAX_ADDED_PIECES:
                return str(model), f"it has the pieces of {vocab.name}" if lines else f"there is no {vocab}"
    t5_tokenizer = ARCHITECTURES["t5"].defaults.tokenizer
    if not lines:  # Cerebras's guide uses T5's tokenizer, and its script writes no vocabulary file.
        return t5_tokenizer, f"there is no {vocab}. If the pieces are not T5's, give --tokenizer"
    if 32_000 <= len(lines) <= 32_000 + _MAX_ADDED_PIECES and "▁Internațional" in pieces:  # This identifies T5's.
        return t5_tokenizer, f"{vocab.name} lists its pieces"
    return str(vocab), "its folder has no SentencePiece model with the same pieces"
