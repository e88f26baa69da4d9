"""Builds a corpus: divides the input files into shards, and writes the missing shards in parallel."""

import json
import logging
import math
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from spanloom.corpus.encoder import DocumentEncoder
from spanloom.corpus.folder import PLAN_FILE, TOKENIZER_FOLDER, missing_shards, read_plan, shard_folder
from spanloom.corpus.shards import SUMMARY_FILE, ShardInput, write_shard
from spanloom.errors import InputError, SpanloomError
from spanloom.processes import exit_with_parent
from spanloom.progress import Progress
from spanloom.readers.corpus_files import FilePart
from spanloom.readers.documents import ReadOptions
from spanloom.storage.files import atomic_folder, read_json, write_json
from spanloom.storage.formats import FORMAT_HEADER
from spanloom.storage.lock import LOCK_FILE
from spanloom.storage.manifest import combined_hash, file_hash
from spanloom.storage.temporary_names import discard
from spanloom.tokenization.backends import limit_threads
from spanloom.tokenization.normalizers import Normalizer
from spanloom.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)
# Shards depend on the input alone. They are small enough to spread over cores, and few enough to open at once.
MIN_SHARD_BYTES = 2**25
_MAX_SHARD_BYTES = 2**28
_TARGET_SHARD_COUNT = 1024
_WorkItem = tuple[int, ShardInput, str]  # A shard's number, its input and its id in the plan.


@dataclass(frozen=True)
class CorpusJob:
    """The folder, the input and the settings of a corpus to build."""

    folder: Path
    shards: list[ShardInput]
    reading: ReadOptions
    keep_duplicates: bool
    tokenizer_hash: str

    @cached_property
    def plan(self) -> dict[str, Any]:
        """Return the content of plan.json. It omits `skip_broken`, so that a failed job can resume with that set."""
        settings = {key: value for key, value in asdict(self.reading).items() if key != "skip_broken"}
        settings |= {"keep_duplicates": self.keep_duplicates, "tokenizer": self.tokenizer_hash}
        shards = [{"held_out": share, "parts": [part.identity for part in parts]} for parts, share in self.shards]
        shards = [shard | {"id": combined_hash([json.dumps([settings, shard])])} for shard in shards]
        return {**FORMAT_HEADER, **settings, "shards": shards}


def plan_shards(
    train: list[FilePart], validation: list[FilePart], reading: ReadOptions, held_out: float | None
) -> list[ShardInput]:
    """Divide the files into shards. By default 5% is held out, up to about 10 MB, if there are no validation files."""
    # Rounding to a power of two means that fixing one record changes no shard but its own.
    total_bytes = 2 ** round(math.log2(sum(file.size for file in train)))
    shard_bytes = min(max(MIN_SHARD_BYTES, total_bytes // _TARGET_SHARD_COUNT), _MAX_SHARD_BYTES)
    if held_out is None:
        held_out = 0.0 if validation else min(0.05, 10**7 / total_bytes)
    shards = []
    for files, share in ((train, held_out), (validation, 1.0)):
        free_bytes = 0
        for part in (part for file in files for part in reading.split_file(file, shard_bytes)):
            if part.end - part.start > free_bytes:
                shards.append(ShardInput([], share))
                free_bytes = shard_bytes
            shards[-1].parts.append(part)
            free_bytes -= part.end - part.start
    return shards


def stored_tokenizer_hash(folder: Path, tokenizer: Tokenizer) -> str:
    """Return the hash of the corpus's copy of `tokenizer`. Release 0.1.0 wrote the same pipeline in other bytes."""
    saved = folder / TOKENIZER_FOLDER / "tokenizer.json"
    if not saved.is_file() or file_hash(saved) == tokenizer.fingerprint:
        return tokenizer.fingerprint
    with suppress(InputError):
        if Tokenizer.load(saved.parent).is_equivalent_to(tokenizer):
            return file_hash(saved)
    return tokenizer.fingerprint


def build_shards(job: CorpusJob, tokenizer: Tokenizer, assigned: slice, workers: int, progress: Progress) -> None:
    """Write those of this machine's `assigned` shards that don't exist yet."""
    _prepare_folder(job, tokenizer)
    numbers = range(len(job.shards))[assigned]
    missing = [number for number in missing_shards(job.folder, len(job.shards)) if number in numbers]
    if existing := len(numbers) - len(missing):
        log.info("%s of %s shards already exist.", f"{existing:,}", f"{len(numbers):,}")
    work = [(number, job.shards[number], job.plan["shards"][number]["id"]) for number in missing]
    processes = min(workers, len(work))
    threads = math.ceil(workers / max(1, processes))  # Cores that have no shard help the others as threads.
    characters_read = multiprocessing.get_context("spawn").Value("q", 0)
    worker = _Worker(job.folder, job.reading, job.keep_duplicates, threads, characters_read)
    start_time = time.monotonic()
    with progress.bar("shards", len(numbers), existing) as bar:

        def report(done: int) -> None:
            millions = characters_read.value / 1e6
            speed = millions / (time.monotonic() - start_time)
            bar(existing + done, f"{millions:,.0f} million characters, {speed:.1f} million per second")

        if processes > 1:
            _write_in_pool(worker, work, processes, report)
        else:
            for done, item in enumerate(work):
                worker.write(*item, on_progress=partial(report, done))


def _prepare_folder(job: CorpusJob, tokenizer: Tokenizer) -> None:
    """Write the plan and a copy of the tokenizer, unless they are already up to date."""
    job.folder.mkdir(parents=True, exist_ok=True)
    with FileLock(job.folder / LOCK_FILE):
        old_plan = read_plan(job.folder) if (job.folder / PLAN_FILE).is_file() else None
        if old_plan != job.plan:
            if old_plan:
                _remove_stale_shards(job, old_plan)
            write_json(job.folder / PLAN_FILE, job.plan)
        saved_tokenizer = job.folder / TOKENIZER_FOLDER / "tokenizer.json"
        if not saved_tokenizer.is_file() or file_hash(saved_tokenizer) != job.tokenizer_hash:
            with atomic_folder(job.folder / TOKENIZER_FOLDER) as folder:
                tokenizer.save(folder)


def _remove_stale_shards(job: CorpusJob, old_plan: dict[str, Any]) -> None:
    """Delete the shards whose input has changed. Only an unfinished job may change, by fixing or dropping files."""
    count = len(old_plan["shards"])
    finished = sorted(set(range(count)) - set(missing_shards(job.folder, count)))
    changed = [key for key, value in job.plan.items() if old_plan.get(key) != value]
    has_new_input = not _file_names_and_shares(job.plan) <= _file_names_and_shares(old_plan)
    if finished and (len(finished) == count or changed != ["shards"] or has_new_input):
        changes = ", ".join("the files or the held-out share" if key == "shards" else key for key in changed)
        raise InputError(f"{job.folder} is a corpus that differs in {changes}. Choose another --out, or delete it.")
    new_ids = {number: shard["id"] for number, shard in enumerate(job.plan["shards"])}
    for number in finished:
        if read_json(shard_folder(job.folder, number) / SUMMARY_FILE)["plan"] != new_ids.get(number):
            discard(shard_folder(job.folder, number))


def _file_names_and_shares(plan: dict[str, Any]) -> set[str | float]:
    names = {name for shard in plan["shards"] for name, *_ in shard["parts"]}
    return names | {shard["held_out"] for shard in plan["shards"]}


@dataclass
class _Worker:
    """Writes shards, in this process or as a copy in each process of a pool."""

    corpus: Path
    reading: ReadOptions
    keep_duplicates: bool
    threads: int
    characters_read: Any  # A multiprocessing.Value, which all the processes share.

    @cached_property
    def _encoder(self) -> DocumentEncoder:
        is_presplit = Normalizer.parse(self.reading.normalizer).splits_sentences
        return DocumentEncoder(
            Tokenizer.load(self.corpus / TOKENIZER_FOLDER), self.threads, find_sentences=not is_presplit
        )

    def write(self, number: int, shard: ShardInput, plan_id: str, on_progress: Callable[[], None]) -> None:
        def count(characters: int) -> None:
            with self.characters_read.get_lock():
                self.characters_read.value += characters
            on_progress()

        destination = shard_folder(self.corpus, number)
        destination.parent.mkdir(exist_ok=True)
        with FileLock(destination.with_name(f".{destination.name}{LOCK_FILE}")), atomic_folder(destination) as folder:
            summary = write_shard(folder, shard, self.reading, self._encoder, self.keep_duplicates, count)
            write_json(folder / SUMMARY_FILE, {"plan": plan_id} | summary)


def _write_in_pool(worker: _Worker, work: Sequence[_WorkItem], processes: int, report: Callable[[int], None]) -> None:
    other_children = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _init_child, (worker, os.getpid()))
    try:
        pending = {pool.submit(_write_in_child, item) for item in work}
        while pending:
            done, pending = wait(pending, timeout=0.5, return_when=FIRST_EXCEPTION)
            for future in done:
                future.result()
            report(len(work) - len(pending))
    except BrokenProcessPool:
        raise SpanloomError(
            "A worker died, perhaps for lack of memory. Run the same command to resume, and try fewer --workers. From "
            'Python, call it under `if __name__ == "__main__":`.'
        ) from None
    finally:
        for process in set(multiprocessing.active_children()) - other_children:
            process.terminate()  # A shard counts only once it is renamed, so no finished work is lost.
        pool.shutdown(cancel_futures=True)


_child_worker: _Worker  # Set in each process of the pool.


def _init_child(worker: _Worker, parent_pid: int) -> None:
    global _child_worker
    _child_worker = worker
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C does.
    limit_threads(worker.threads)
    exit_with_parent(parent_pid)


def _write_in_child(item: _WorkItem) -> None:
    _child_worker.write(*item, on_progress=lambda: None)
