"""The public `train_tokenizer` and `build_corpus` functions, which prepare raw text for pre-training."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from spanloom.corpus.building import CorpusJob, build_shards, plan_shards, stored_tokenizer_hash
from spanloom.corpus.folder import PLAN_FILE, TOKENIZER_FOLDER, Corpus, missing_shards, write_manifest
from spanloom.corpus.shards import SUMMARY_FILE
from spanloom.errors import InputError, suggest
from spanloom.progress import SILENT, Progress
from spanloom.readers.corpus_files import FilePart, find_corpus_files
from spanloom.readers.documents import KINDS, ReadOptions
from spanloom.runs.folder import require_unused
from spanloom.sources.lookup import ModelName, find_tokenizer
from spanloom.storage.cache import cache_path
from spanloom.storage.copies import output_folder, upload
from spanloom.storage.files import expand_user, fill_folder
from spanloom.storage.manifest import MANIFEST
from spanloom.storage.stores import Bucket, is_url
from spanloom.tokenization import vocabulary
from spanloom.tokenization.normalizers import Normalizer

log = logging.getLogger(__name__)
Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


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
    """Train a tokenizer on a sample of raw text, save it, and return its size and its quality on held-out text.

    Args:
        files: The raw text: files, folders, globs or URLs.
        out: A new or empty folder, or a URL.
        kind: "unigram" (SentencePiece, for an encoder-decoder) or "wordpiece" (for an encoder).
        size: The vocabulary size. A unigram vocabulary gets 100 sentinel tokens in addition.
        sample_mb: The maximum size of the sample, in megabytes.
        seed: The random seed for drawing the sample.
        lowercase: Whether the tokenizer lowercases its input.
        strip_accents: Whether the tokenizer removes combining marks. Only for "wordpiece".
        normalizer: Cleanup steps, as in "arabic,no-diacritics". Those on characters become part of the tokenizer.
        field: The JSON field or table column that holds the text.
        encoding: The files' text encoding. Default: detected.
        skip_broken: Whether to skip unreadable records instead of raising an error.
        progress: Receives progress updates.
    """
    if kind not in vocabulary.KINDS:
        raise InputError(f"--kind can't be {kind!r}. {suggest(kind, vocabulary.KINDS)}")
    if strip_accents and kind != "wordpiece":
        raise InputError("--strip-accents is for --kind wordpiece.")
    if not (1 <= size <= 2**24 and 0 < sample_mb < 2**20 and 0 <= seed < 2**63):
        raise InputError(
            "--size and --sample-mb must be above 0, and --seed can't be negative. "
            f"Their limits are {2**24:,}, {2**20:,} and 2^63."
        )
    if not is_url(out):
        require_unused(expand_user(out))
    rules = Normalizer.parse(normalizer).character_rules
    reading = ReadOptions(field, "line", encoding, skip_broken, ",".join(rules))
    sample, bytes_read = vocabulary.sample_passages(_find_files(files), reading, int(sample_mb * 1e6), seed, progress)
    if not sample:
        raise InputError("The sample is empty: the files hold no text, or --sample-mb is too small for one passage.")
    passages, held_out = vocabulary.hold_out(sample)
    bytes_used = sum(len(passage.encode()) for passage in passages)
    memory_gb = 0.1 + bytes_used * vocabulary.MEMORY_PER_BYTE[kind] / 1e9
    message = "Training on %.3g MB of the %.3g MB read, which takes about %.1f GB of memory."
    log.info(message, bytes_used / 1e6, bytes_read / 1e6, memory_gb)
    with output_folder(out) as folder, fill_folder(folder) as scratch:
        if kind == "unigram":
            tokenizer = vocabulary.train_unigram(passages, size, lowercase, scratch)
        else:
            tokenizer = vocabulary.train_wordpiece(passages, size, lowercase, strip_accents)
        if rules:
            tokenizer = tokenizer.with_rules(rules)
            (scratch / "spiece.model").unlink(missing_ok=True)  # That file can't hold the rules.
        tokenizer.save(scratch)
    sizes = {"size": tokenizer.size, "bytes_read": bytes_read, "bytes_used": bytes_used}
    quality = vocabulary.measure_quality(tokenizer, held_out) if held_out else None
    return {"folder": str(out), "kind": kind, **sizes, "held_out": quality}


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
    """Tokenize raw text into a corpus, or resume doing so. Return a summary, with counts once no shard is missing.

    Args:
        files: The raw text: files, folders, globs or URLs.
        tokenizer: A model, a run or another corpus, or a tokenizer's folder or file.
        out: The corpus's folder or URL.
        field: The JSON field or table column that holds the text.
        documents: What one document is in plain text: a "line", a "paragraph" (up to a blank line) or a "file".
        normalizer: Cleanup steps: "arabic", "english", or a list such as "arabic,no-diacritics,alef".
        encoding: The files' text encoding. Default: detected.
        validation: Files to hold out for validation, in place of a fraction of the documents.
        held_out: The fraction of the documents to hold out. Default: 0.05, up to about 10 MB of input.
        shard: "I/N" builds only every Nth shard, from shard I, so that N machines can share the work.
        workers: The number of CPU cores to use. Default: all.
        skip_broken: Whether to skip unreadable records instead of raising an error.
        keep_duplicates: Whether to keep documents that are repeated within a shard.
        progress: Receives progress updates.
    """
    bucket = Bucket(str(out)) if is_url(out) else None
    assigned_shards = _parse_shard(shard)
    folder = cache_path("corpora", str(out)) if bucket else expand_user(out)
    if held_out is not None and (validation or not 0 <= held_out <= 1):
        raise InputError("--held-out is a fraction from 0 to 1, and can't be combined with --validation.")
    if workers is not None and not 1 <= workers <= 1024:
        raise InputError("--workers must be 1 or more, and at most 1,024.")
    if not (folder / PLAN_FILE).is_file():
        require_unused(folder)
    train_files, validation_files = _find_corpus_files(files, validation, folder)
    cleanup = Normalizer.parse(normalizer)
    reading = ReadOptions(field, documents, encoding, skip_broken, ",".join(cleanup.steps))
    corpus_tokenizer = find_tokenizer(tokenizer).with_rules(cleanup.character_rules)
    for rule in corpus_tokenizer.rules:
        if f"no-{rule}" in (normalizer or "") and rule not in cleanup.steps:
            raise InputError(f"The tokenizer itself has the step {rule}. Train one with this --normalizer.")
    shards = plan_shards(train_files, validation_files, reading, held_out)
    if bucket and not (folder / PLAN_FILE).is_file():
        _download_plan(bucket, folder)
    job = CorpusJob(folder, shards, reading, keep_duplicates, stored_tokenizer_hash(folder, corpus_tokenizer))
    if not shards[assigned_shards]:
        log.info("The input makes only %d shards, so this part has none to build.", len(shards))
    if bucket and (uploaded := bucket.listing()) and bucket.read_json(PLAN_FILE) != job.plan:
        contents = "another corpus" if PLAN_FILE in uploaded else "other files"
        raise InputError(f"{out} already holds {contents}. Choose another --out.")

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    build_shards(job, corpus_tokenizer, assigned_shards, workers or cores, progress)
    if bucket:
        _upload_shards(folder, bucket)
    summary = {"folder": str(out), "shards": len(shards), "missing": len(missing_shards(folder, len(shards)))}
    if summary["missing"]:
        if bucket:  # Other machines upload the remaining shards, and a run downloads them all.
            summary["missing"] = len(shards) - sum(name.endswith(f"/{SUMMARY_FILE}") for name in bucket.listing())
        return summary

    manifest = write_manifest(folder)
    if bucket:
        bucket.put(folder / MANIFEST, MANIFEST)
    counts = manifest["counts"]
    input_kinds = sorted({kind for entry in manifest["shards"] for kind in entry["kinds"]})
    log.info("The input was read as %s.", "; and as ".join(KINDS[kind] for kind in input_kinds))
    if counts["tokens"] == counts["held_out_tokens"] and not (held_out == 1 and counts["tokens"]):
        raise InputError("The corpus has no training text. Check --field, --normalizer and --held-out, and delete it.")
    if validation_files and (overlap := Corpus(folder).count_leaked_documents()):
        total = counts["held_out_documents"]
        log.warning("%s of the %s held-out documents are in the training files too.", f"{overlap:,}", f"{total:,}")
    _warn_about_corpus(manifest)
    return summary | {"counts": counts, "read_as": input_kinds}


def _find_files(files: Files) -> list[FilePart]:
    return find_corpus_files([os.fspath(file) for file in ([files] if isinstance(files, str | os.PathLike) else files)])


def _find_corpus_files(files: Files, validation: Files, corpus_folder: Path) -> tuple[list[FilePart], list[FilePart]]:
    """Return the training files and the validation files. A file that matches both is used for validation only."""
    validation_files = _find_files(validation) if validation else []
    validation_locations = {file.real_address for file in validation_files}
    train_files = [file for file in _find_files(files) if file.real_address not in validation_locations]
    if not train_files:
        raise InputError("Every file is a --validation file, so there is nothing to train on.")
    for file in train_files + validation_files:
        if Path(file.address).is_relative_to(corpus_folder.resolve()):
            raise InputError(f"{file.address} is inside the corpus folder. Choose an --out outside the input.")
    return train_files, validation_files


def _parse_shard(shard: str | None) -> slice:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", shard or "0/1")
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"--shard {shard}: write I/N, with I from 0 to N-1, as in 0/4, 1/4, 2/4 and 3/4.")
    return slice(int(match[1]), None, int(match[2]))


def _download_plan(bucket: Bucket, folder: Path) -> None:
    """Copy the plan and the tokenizer of a corpus that another machine has begun, perhaps with release 0.1.0."""
    names = bucket.listing()
    if PLAN_FILE in names:
        (folder / TOKENIZER_FOLDER).mkdir(parents=True, exist_ok=True)
        for name in (PLAN_FILE, *(name for name in names if Path(name).parent == Path(TOKENIZER_FOLDER))):
            bucket.get(name, folder / name)


def _upload_shards(folder: Path, bucket: Bucket) -> None:
    """Upload the corpus, except for the shards that the bucket already has in full, as their summary files show."""
    bucket.put(folder / PLAN_FILE, PLAN_FILE)
    complete = {name.removesuffix(SUMMARY_FILE) for name in bucket.listing() if name.endswith(f"/{SUMMARY_FILE}")}
    upload(folder, bucket, lambda name: name.startswith("shards/") and f"{name.rpartition('/')[0]}/" in complete)


def _warn_about_corpus(manifest: dict[str, Any]) -> None:
    counts = manifest["counts"]
    if counts["skipped"]:
        first = next((entry["first_skipped"] for entry in manifest["shards"] if entry["first_skipped"]), "")
        log.warning("%s broken records were skipped. The first is %s", f"{counts['skipped']:,}", first)
    if counts["unknown"] > 0.01 * counts["tokens"]:
        percent = 100 * counts["unknown"] / counts["tokens"]
        log.warning("%.1f%% of the tokens are unknown. `spanloom tokenizer` makes a vocabulary for this text.", percent)
    if not counts["held_out_tokens"]:
        log.warning("No document is held out, so a run on this corpus can't be validated. See --held-out.")
