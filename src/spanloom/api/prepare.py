"""`tokenizer` and `corpus`: from raw text to what pre-training reads."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from spanloom.corpus.building import Job, build, deal
from spanloom.corpus.folder import PLAN, Corpus, missing_shards, write_manifest
from spanloom.corpus.shards import SUMMARY
from spanloom.errors import InputError, suggest
from spanloom.progress import SILENT, Progress
from spanloom.readers.documents import KINDS, Reading
from spanloom.readers.inputs import find_inputs
from spanloom.runs.folder import require_unused
from spanloom.sources.lookup import ModelName, find_tokenizer
from spanloom.storage.cache import cache_place
from spanloom.storage.copies import upload, written_to
from spanloom.storage.files import expand_user, filled_folder
from spanloom.storage.manifest import MANIFEST
from spanloom.storage.stores import Bucket, is_url
from spanloom.tokenization import vocabulary
from spanloom.tokenization.normalizers import Normalizer

log = logging.getLogger(__name__)
Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
_MANY_UNKNOWN = 0.01


def train_tokenizer(
    files: Files,
    *,
    out: str | os.PathLike[str],
    kind: str = "unigram",
    size: int = 32_000,
    sample_mb: float = 100,
    seed: int = 0,
    lowercase: bool = False,
    strip_accents: bool = False,
    normalizer: str | None = None,
    field: str = "text",
    encoding: str | None = None,
    skip_broken: bool = False,
    progress: Progress = SILENT,
) -> dict[str, Any]:
    """Train a vocabulary on a sample of `files`, and write it to the new folder `out`. Returns how good it is."""
    if kind not in vocabulary.KINDS:
        raise InputError(f"--kind can't be {kind!r}. {suggest(kind, vocabulary.KINDS)}")
    if strip_accents and kind != "wordpiece":
        raise InputError("--strip-accents is for --kind wordpiece.")
    if not (1 <= size <= 2**24 and 0 < sample_mb < 2**20 and 0 <= seed < 2**63):
        raise InputError("--size and --sample-mb must be above 0, and --seed can't be negative.")
    if not is_url(out):
        require_unused(expand_user(out))
    rules = Normalizer.named(normalizer).character_rules
    reading = Reading(field, "line", encoding, skip_broken, ",".join(rules))
    sample, read = vocabulary.sample(find_inputs(_patterns(files)), reading, int(sample_mb * 1e6), seed, progress)
    if not sample:
        raise InputError("The sample is empty: the files hold no text, or --sample-mb is too small for one passage.")
    passages, held_out = vocabulary.hold_out(sample)
    used = sum(len(passage.encode()) for passage in passages)
    memory = 0.1 + used * vocabulary.MEMORY_PER_BYTE[kind] / 1e9
    log.info(
        "Training on %.3g MB of the %.3g MB read, which takes about %.1f GB of memory.", used / 1e6, read / 1e6, memory
    )
    with written_to(out) as folder, filled_folder(folder) as scratch:
        if kind == "unigram":
            tokenizer = vocabulary.train_unigram(passages, size, lowercase, scratch)
        else:
            tokenizer = vocabulary.train_wordpiece(passages, size, lowercase, strip_accents)
        if rules:
            tokenizer = tokenizer.with_rules(rules)
            (scratch / "spiece.model").unlink(missing_ok=True)
        tokenizer.save(scratch)
    about = {"folder": str(out), "kind": kind, "size": tokenizer.size, "bytes_read": read, "bytes_used": used}
    return about | {"held_out": vocabulary.quality(tokenizer, held_out) if held_out else None}


def build_corpus(
    files: Files,
    *,
    tokenizer: ModelName,
    out: str | os.PathLike[str],
    field: str = "text",
    documents: str = "line",
    normalizer: str | None = None,
    encoding: str | None = None,
    validation: Files = (),
    held_out: float | None = None,
    shard: str | None = None,
    workers: int | None = None,
    skip_broken: bool = False,
    keep_duplicates: bool = False,
    progress: Progress = SILENT,
) -> dict[str, Any]:
    """Tokenize `files` into the corpus `out`, or go on with it. Returns its counts, once all its shards are there."""
    store, mine = Bucket(str(out)) if is_url(out) else None, _share_of_the_work(shard)
    folder = cache_place("corpora", str(out)) if store else expand_user(out)
    if held_out is not None and (validation or not 0 <= held_out <= 1):
        raise InputError("--held-out is a share from 0 to 1, and can't be given with --validation.")
    if workers is not None and workers < 1:
        raise InputError("--workers must be 1 or more.")
    if not (folder / PLAN).is_file():
        require_unused(folder)
    held = find_inputs(_patterns(validation)) if validation else []
    places = {part.place for part in held}  # A glob may well match both.
    train = [part for part in find_inputs(_patterns(files)) if part.place not in places]
    if not train:
        raise InputError("Every file is a --validation file, so there is nothing to train on.")
    if inside := [part for part in (*train, *held) if Path(part.address).is_relative_to(folder.resolve())]:
        raise InputError(f"{inside[0].address} lies in the corpus's own folder. Choose an --out outside the input.")
    steps = Normalizer.named(normalizer)
    reading = Reading(field, documents, encoding, skip_broken, ",".join(steps.steps))
    found = find_tokenizer(tokenizer).with_rules(steps.character_rules)
    for rule in (rule for rule in found.rules if f"no-{rule}" in (normalizer or "") and rule not in steps.steps):
        raise InputError(f"The tokenizer itself has the step {rule}. Train one with this --normalizer.")
    job = Job(folder, deal(train, held, reading, held_out), reading, keep_duplicates, found.fingerprint)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not job.shards[mine]:
        log.info("The input gives %d shards, so this part has none to make.", len(job.shards))
    if store and (there := store.listing()) and store.read(PLAN) != job.plan:
        what = "another corpus" if PLAN in there else "other files"
        raise InputError(f"{out} already holds {what}. Choose another --out.")
    build(job, found, mine, workers or cores, progress)
    if store:
        store.put(folder / PLAN, PLAN)
        there = store.listing()
        upload(
            folder, store, lambda name: name.startswith("shards/") and f"{name.rpartition('/')[0]}/{SUMMARY}" in there
        )
        if missing_shards(folder, len(job.shards)):  # Other machines make the rest, and a run fetches them all.
            done = sum(name.endswith(f"/{SUMMARY}") for name in store.listing())
            return {"folder": str(out), "shards": len(job.shards), "missing": len(job.shards) - done}

    about = {"folder": str(out), "shards": len(job.shards), "missing": len(missing_shards(folder, len(job.shards)))}
    if about["missing"]:
        return about
    manifest = write_manifest(folder)
    if store:
        store.put(folder / MANIFEST, MANIFEST)
    counts, kinds = manifest["counts"], sorted({kind for own in manifest["shards"] for kind in own["kinds"]})
    log.info("The input was read as %s.", "; and as ".join(KINDS[kind] for kind in kinds))
    if counts["tokens"] == counts["held_out_tokens"] and not (held_out == 1 and counts["tokens"]):
        raise InputError(
            "The corpus has no text to train on. Check --field, --normalizer and --held-out, and delete it."
        )
    if held and (shared := Corpus(folder).held_out_in_training()):
        log.warning(
            "%s of the %s held-out documents are in the training files too.",
            f"{shared:,}",
            f"{counts['held_out_documents']:,}",
        )
    _warn(counts, next(filter(None, (own["first_skipped"] for own in manifest["shards"])), ""))
    return about | {"counts": counts, "read_as": kinds}


def _warn(counts: dict[str, int], first_skipped: str) -> None:
    if counts["skipped"]:
        log.warning("%s broken records were left out. The first is %s", f"{counts['skipped']:,}", first_skipped)
    if counts["unknown"] > _MANY_UNKNOWN * counts["tokens"]:
        share = 100 * counts["unknown"] / counts["tokens"]
        log.warning("%.1f%% of the tokens are unknown. `spanloom tokenizer` makes a vocabulary for this text.", share)
    if not counts["held_out_tokens"]:
        log.warning("No document is held out, so a run on this corpus can't be validated. See --held-out.")


def _patterns(files: Files) -> list[str]:
    return [os.fspath(file) for file in ([files] if isinstance(files, str | os.PathLike) else files)]


def _share_of_the_work(shard: str | None) -> slice:
    parts = re.fullmatch(r"(\d{1,9})/(\d{1,9})", shard or "0/1")
    if not parts or int(parts[1]) >= int(parts[2]):
        raise InputError(f"--shard {shard}: write I/N, with I from 0 to N-1, as in 0/4, 1/4, 2/4 and 3/4.")
    return slice(int(parts[1]), None, int(parts[2]))
