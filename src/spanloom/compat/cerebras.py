"""`import cerebras`: the flags of the Model Zoo's run.py as a recipe, and that job carried out."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spanloom.compat.cerebras_params import Params, model_section, task_section, train_section
from spanloom.compat.imported import absolute, checked, commented, reasons
from spanloom.errors import InputError, suggest
from spanloom.progress import Progress
from spanloom.recipe.defaults import PRESET_TOKENIZER
from spanloom.runs.folder import RunFolder
from spanloom.runs.results import Results
from spanloom.storage.files import expand_user
from spanloom.storage.manifest import combined_hash
from spanloom.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)
MODES = ("train", "eval", "train_and_eval")
TASK = "text"
_OWN_PIECES = 3  # that Cerebras adds to a list, at most


@dataclass(frozen=True)
class Imported:
    recipe: dict[str, Any]
    ignored: dict[str, str]  # keys and flags, each with the reason
    corpus: dict[str, Any]  # the arguments of `build_corpus`
    mode: str
    model_dir: Path
    checkpoint: str | None  # the model that `eval` scores, if not the run's newest
    tokenizer_note: str  # which one was taken, and why

    @property
    def text(self) -> str:
        return commented(self.recipe, self._comments())

    def carry_out(self, validate_only: bool, progress: Progress) -> Results | None:
        from spanloom.api.evaluate import evaluate
        from spanloom.api.prepare import build_corpus
        from spanloom.api.run import run
        from spanloom.sources.model_source import find_model
        from spanloom.trainer.pipeline import check

        model, which = (self.checkpoint, None) if self.checkpoint else (self.model_dir, "last")
        if self.mode == "eval":
            if not self.checkpoint and not RunFolder(self.model_dir).exists:
                raise InputError(f"{self.model_dir} holds no run to score. Train first, or give --checkpoint_path.")
            find_model(model, which)
        log.info("%s", self.tokenizer_note)
        if (kinds := build_corpus(**self.corpus, progress=progress)["read_as"]) != ["pieces"]:
            log.warning("The data is not all SentencePiece's pieces, as Cerebras prepares it: %s.", ", ".join(kinds))
        if validate_only:
            if self.mode == "eval":
                evaluate(model, TASK, checkpoint=which, limit=2, recipe=self.recipe, progress=progress)
            else:
                check(self.recipe, progress=progress)
            return None
        if self.mode != "eval":
            return run(self.recipe, out=self.model_dir, progress=progress)
        limit = self.recipe["evaluate"].get("limit")
        return evaluate(model, TASK, checkpoint=which, limit=limit, recipe=self.recipe, progress=progress)

    def _comments(self) -> Iterator[str]:
        validation = ["--validation", *self.corpus["validation"]] if self.corpus["validation"] else []
        validation += ["--held-out", "1"] if self.corpus.get("held_out") else []
        options = ["--tokenizer", self.corpus["tokenizer"], "--keep-duplicates", "--out", self.corpus["out"]]
        yield "Save this as recipe.yaml and run these; or add --run to the import."
        yield f"  {shlex.join(['spanloom', 'corpus', *self.corpus['files'], *validation, *options])}"
        if self.mode == "eval":
            model = [self.checkpoint] if self.checkpoint else [str(self.model_dir), "--checkpoint", "last"]
            limit = ["--limit", str(self.recipe["evaluate"]["limit"])] if "limit" in self.recipe["evaluate"] else []
            yield f"  {shlex.join(['spanloom', 'eval', *model, TASK, '--recipe', 'recipe.yaml', *limit])}"
        else:
            yield f"  {shlex.join(['spanloom', 'run', 'recipe.yaml', '--out', str(self.model_dir)])}"
        yield self.tokenizer_note
        yield "Examples take T5's form: the input has an end token, and the decoder starts from the padding id."
        yield from reasons(self.ignored)


def import_cerebras(
    params_file: str,
    mode: str,
    model_dir: str | None,
    checkpoint_path: str | None,
    config: str | None,
    cpu: bool,
    tokenizer: str | None,
    ignored_flags: dict[str, str],
) -> Imported:
    """Paths in the file are relative to the current folder, as they are for run.py."""
    if mode not in MODES:
        raise InputError(f"--mode can't be {mode!r}. {suggest(mode, MODES)}")
    params = Params.read(expand_user(params_file), config)
    in_file = (
        params.get(("runconfig", "model_dir"), str, "./model_dir"),
        params.get(("runconfig", "checkpoint_path"), str, ""),
    )
    folder, checkpoint = absolute(model_dir or in_file[0]), checkpoint_path or in_file[1] or None
    if checkpoint and checkpoint.endswith(".mdl"):
        raise InputError(
            f"{checkpoint} is a Cerebras checkpoint, which Spanloom can't read. Name a Spanloom checkpoint or a "
            "Hugging Face model; newer releases of the Model Zoo convert to the latter."
        )
    checkpoint = str(absolute(checkpoint)) if checkpoint and Path(checkpoint).exists() else checkpoint
    tokenizer, why = (tokenizer, "--tokenizer names it") if tokenizer else _tokenizer(params)
    files, held = _folders(params, "train_input"), _folders(params, "eval_input") if params.raw(("eval_input",)) else []
    corpus: dict[str, Any] = {"files": files, "validation": held, "out": f"{folder}-corpus"}
    if mode == "eval" and held:  # A corpus of its own, so that other data can be scored, and no more is converted.
        corpus = {"files": held, "validation": [], "held_out": 1, "out": f"{folder}-eval-{combined_hash(held)[:8]}"}
    elif held == files:
        corpus["validation"] = []
        ignored_flags = ignored_flags | {
            "eval_input.src_data_dir": "it is the training data, of which a share is held out"
        }
    corpus |= {"tokenizer": tokenizer, "keep_duplicates": True}
    model, train = model_section(params), train_section(params)
    is_custom_metric = checkpoint and Path(checkpoint).is_relative_to(folder)
    if checkpoint and is_custom_metric and mode != "eval":
        ignored_flags = ignored_flags | {"--checkpoint_path": "a run always goes on from its newest whole checkpoint"}
    elif checkpoint and mode != "eval":
        model = {"from": checkpoint, "dropout_rate": model["dropout_rate"]}
        ignored_flags = ignored_flags | {
            "the model's sizes": "they are the checkpoint's, whose weights start a new run, at step 0 of the schedule"
        }
    recipe = {
        "model": model,
        "seed": params.get(("runconfig", "seed"), int, 0),
        "tasks": {TASK: {"corpus": corpus["out"]} | task_section(params)},
        "train": train,
    }
    recipe |= _intervals(params, mode, train) | ({"hardware": {"device": "cpu"}} if cpu else {})
    return Imported(
        checked(recipe, params_file),
        params.ignored() | ignored_flags,
        corpus,
        mode,
        folder,
        checkpoint,
        f"The tokenizer is {tokenizer}, as {why}.",
    )


def _intervals(params: Params, mode: str, train: dict[str, Any]) -> dict[str, Any]:
    batch = params.get(("eval_input", "batch_size"), int, train["batch_size"])
    evaluate: dict[str, Any] = {"select": "last"}
    if steps := params.get(("runconfig", "eval_steps"), int, 0):
        evaluate["limit"] = steps * batch
    if mode == "train" and "steps" in train:  # The last step is always validated, and in this mode no other is.
        evaluate["every"] = train["steps"]
    every = {
        ours: params.get(("runconfig", key), int, 0)
        for ours, key in (("checkpoints", "checkpoint_steps"), ("log", "log_steps"))
    }
    return {"evaluate": evaluate} | {section: {"every": value} for section, value in every.items() if value}


def _folders(params: Params, section: str) -> list[str]:
    keys = (section, "src_data_dir")
    given = params.get(keys, list[str]) if isinstance(params.raw(keys), list) else [params.get(keys, str)]
    return [str(absolute(name)) for name in given]


def _tokenizer(params: Params) -> tuple[str, str]:
    """With the reason. The SentencePiece model behind the list of pieces is best: only that cuts new text alike."""
    listing = absolute(params.get(("train_input", "src_vocab_file"), str))
    lines = listing.read_bytes().splitlines() if listing.is_file() else []
    listed = {line.split(b"\t")[0].decode(errors="replace") for line in lines}
    for model in sorted(listing.parent.glob("*.model"), key=lambda path: (path.name != "spiece.model", path)):
        with suppress(InputError):
            if len(listed - {*Tokenizer.load(model).pieces}) <= _OWN_PIECES:
                return str(model), f"it has the pieces of {listing.name}" if lines else f"there is no {listing}"
    if not lines:  # Their guide tokenizes with T5's own, and their script writes no list.
        return PRESET_TOKENIZER, f"there is no {listing}. If the pieces are not T5's, give --tokenizer"
    if 32_000 <= len(lines) <= 32_000 + _OWN_PIECES and "▁Internațional" in listed:
        return PRESET_TOKENIZER, f"{listing.name} lists its pieces"
    return str(listing), "no SentencePiece model with its pieces lies beside it"
