"""Deals the input into shards, and makes those that are missing, on every core."""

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
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from spanloom.corpus.encoder import Encoder
from spanloom.corpus.folder import PLAN, TOKENIZER, missing_shards, read_plan, shard_folder
from spanloom.corpus.shards import SUMMARY, write_shard
from spanloom.errors import InputError, SpanloomError
from spanloom.processes import end_with
from spanloom.progress import Progress
from spanloom.readers.documents import Reading
from spanloom.readers.inputs import Part
from spanloom.storage.files import new_folder, read_json, remove_folder, write_json
from spanloom.storage.formats import STAMP, read_versioned
from spanloom.storage.lock import LOCK
from spanloom.storage.manifest import combined_hash, file_hash
from spanloom.tokenization.normalizers import Normalizer
from spanloom.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)
# Shards depend on the input alone. They are small enough to share among cores, and few enough to open at once.
SMALLEST_SHARD, _LARGEST_SHARD, _SHARDS = 2**25, 2**28, 1024
_MOST_HELD_OUT, _HELD_OUT_BYTES = 0.05, 10**7


@dataclass(frozen=True)
class Job:
    folder: Path
    shards: list[tuple[list[Part], float]]  # each one's input, and the share of it that is held out
    reading: Reading
    keep_duplicates: bool
    tokenizer: str  # its hash

    @cached_property
    def plan(self) -> dict[str, Any]:
        """All that decides the corpus. Whether broken records are skipped may change, so that a job can go on."""
        settings = {key: value for key, value in asdict(self.reading).items() if key != "skip_broken"}
        settings |= {"keep_duplicates": self.keep_duplicates, "tokenizer": self.tokenizer}
        shards = [{"held_out": share, "parts": [part.identity for part in parts]} for parts, share in self.shards]
        shards = [own | {"id": combined_hash([json.dumps([settings, own])])} for own in shards]
        return dict[str, Any](STAMP) | settings | {"shards": shards}


def deal(
    train: Sequence[Part], validation: Sequence[Part], reading: Reading, held_out: float | None
) -> list[tuple[list[Part], float]]:
    # To the nearest power of two, so that mending a record changes no other shard than its own.
    total = 2 ** round(math.log2(sum(part.size for part in train)))
    size = min(max(SMALLEST_SHARD, total // _SHARDS), _LARGEST_SHARD)
    if held_out is None:
        held_out = 0.0 if validation else min(_MOST_HELD_OUT, _HELD_OUT_BYTES / total)
    shards: list[tuple[list[Part], float]] = []
    for files, share in ((train, held_out), (validation, 1.0)):
        room = 0
        for part in (part for whole in files for part in reading.parts(whole, size)):
            if part.end - part.start > room:
                shards.append(([], share))
                room = size
            shards[-1][0].append(part)
            room -= part.end - part.start
    return shards


def build(job: Job, tokenizer: Tokenizer, mine: slice, workers: int, progress: Progress) -> None:
    """Make those of the shards `mine` that are not there yet."""
    _open(job, tokenizer)
    wanted = range(len(job.shards))[mine]
    missing = [number for number in missing_shards(job.folder, len(job.shards)) if number in wanted]
    if len(missing) < len(wanted):
        log.info("%s of %s shards are there already.", f"{len(wanted) - len(missing):,}", f"{len(wanted):,}")
    processes = min(workers, len(missing))
    work = [
        (job.folder, number, *job.shards[number], job.reading, job.keep_duplicates, job.plan["shards"][number]["id"])
        for number in missing
    ]
    context = multiprocessing.get_context("spawn")
    read, began = context.Value("q", 0), time.monotonic()
    with progress.bar("shards", len(wanted), len(wanted) - len(missing)) as bar:

        def show(done: int) -> None:
            speed = read.value / 1e6 / (time.monotonic() - began)
            bar(
                len(wanted) - len(missing) + done,
                f"{read.value / 1e6:,.0f} million characters, {speed:.1f} million a second",
            )

        if processes == 1:
            worker = _Worker(job.folder, workers, read)
            for done, arguments in enumerate(work):
                worker.on_progress = partial(show, done)
                worker.make(*arguments)
        elif processes:
            # Cores that have no shard of their own help the others as threads.
            _in_processes(
                work,
                ProcessPoolExecutor(
                    processes, context, _begin, (job.folder, -(-workers // processes), read, os.getpid())
                ),
                show,
            )


def _in_processes(work: list[tuple[Any, ...]], pool: ProcessPoolExecutor, show: Callable[[int], None]) -> None:
    others = set(multiprocessing.active_children())
    try:
        pending = {pool.submit(_make, *arguments) for arguments in work}
        while pending:
            done, pending = wait(pending, 0.5, FIRST_EXCEPTION)
            for future in done:
                future.result()
            show(len(work) - len(pending))
    except BrokenProcessPool:
        raise SpanloomError(
            "A worker died, perhaps for lack of memory. The same command goes on; try fewer --workers. From Python, "
            'call it under `if __name__ == "__main__":`.'
        ) from None
    finally:
        for process in set(multiprocessing.active_children()) - others:
            process.terminate()  # A shard counts only once it is renamed, so this loses nothing that is done.
        pool.shutdown(cancel_futures=True)


def _open(job: Job, tokenizer: Tokenizer) -> None:
    job.folder.mkdir(parents=True, exist_ok=True)
    with FileLock(job.folder / LOCK):
        earlier = read_plan(job.folder) if (job.folder / PLAN).is_file() else None
        if earlier != job.plan:
            if earlier:
                _give_way(job, earlier)
            write_json(job.folder / PLAN, job.plan)
        copy = job.folder / TOKENIZER / "tokenizer.json"
        if not copy.is_file() or file_hash(copy) != job.tokenizer:
            with new_folder(job.folder / TOKENIZER) as folder:
                tokenizer.save(folder)


def _give_way(job: Job, earlier: dict[str, Any]) -> None:
    """A job that was stopped may go on with files mended or left out. It keeps each shard whose input is the same."""
    count, changed = len(earlier["shards"]), [key for key, value in job.plan.items() if earlier.get(key) != value]
    done = sorted({*range(count)} - {*missing_shards(job.folder, count)})
    now, then = ({part[0] for own in plan["shards"] for part in own["parts"]} for plan in (job.plan, earlier))
    shares, before = ({own["held_out"] for own in plan["shards"]} for plan in (job.plan, earlier))
    if done and (len(done) == count or changed != ["shards"] or not (now <= then and shares <= before)):
        what = ", ".join("the files or the held-out share" if key == "shards" else key for key in changed)
        raise InputError(f"{job.folder} is a corpus that differs in {what}. Choose another --out, or delete it.")
    wanted = {number: own["id"] for number, own in enumerate(job.plan["shards"])}
    for place in (shard_folder(job.folder, number) for number in done):
        if read_json(place / SUMMARY)["plan"] != wanted.get(int(place.name)):
            remove_folder(place)


class _Worker:
    def __init__(self, folder: Path, threads: int, read: Any) -> None:
        self._tokenizer, self._read = Tokenizer.load(folder / TOKENIZER), read
        self.on_progress: Callable[[], None] = lambda: None
        normalizer = Normalizer.named(read_versioned(folder / PLAN)["normalizer"])
        self._encoder = Encoder(self._tokenizer, threads, not normalizer.splits_sentences)

    def make(
        self,
        corpus: Path,
        number: int,
        parts: list[Part],
        held_out: float,
        reading: Reading,
        duplicates: bool,
        plan: str,
    ) -> None:
        place = shard_folder(corpus, number)
        place.parent.mkdir(exist_ok=True)
        with FileLock(place.with_name(f".{place.name}{LOCK}")), new_folder(place) as folder:
            summary = write_shard(
                folder, parts, reading, self._tokenizer, self._encoder, held_out, duplicates, self._count
            )
            write_json(folder / SUMMARY, {"plan": plan} | summary)

    def _count(self, characters: int) -> None:
        with self._read.get_lock():
            self._read.value += characters
        self.on_progress()


_worker: _Worker


def _begin(folder: Path, threads: int, read: Any, parent: int) -> None:
    global _worker
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C does.
    os.environ["RAYON_NUM_THREADS"] = str(threads)
    end_with(parent)
    _worker = _Worker(folder, threads, read)


def _make(*arguments: Any) -> None:
    _worker.make(*arguments)
