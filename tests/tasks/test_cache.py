import gc
import os
import shutil
import time
import tracemalloc

import numpy as np
import pytest

from spanloom.planning.data_checks import check_task
from spanloom.planning.task_data import TaskData
from spanloom.storage import cache
from spanloom.tasks import encoding, loading
from spanloom.tasks.settings import TaskSettings
from tests.helpers import sentences, write_csv


@pytest.fixture
def work(tmp_path, monkeypatch):
    """The passes over the data that are made, in a cache of its own."""
    monkeypatch.setenv("SPANLOOM_CACHE", str(tmp_path / "cache"))
    done = []
    for module, name, label in ((loading, "write_store", "read"), (encoding, "chunks", "tokenize")):

        def counted(*arguments, function=getattr(module, name), label=label):  # noqa: B008
            done.append(label)
            return function(*arguments)

        monkeypatch.setattr(module, name, counted)
    return done


def prepared(path, tokenizer, **keys):
    settings = TaskSettings(**{"train": str(path), "input": "kind: {text}", "target": "{kind}"} | keys)
    return TaskData.encode("t", settings, loading.load_splits("t", settings), tokenizer)


def test_the_cache_follows_content_template_and_tokenizer_and_not_the_path(tmp_path, tokenizer, work):
    def passes(*arguments, **keys):
        work.clear()
        return prepared(*arguments, **keys).splits["train"], list(work)

    path = write_csv(tmp_path / "rows.csv", ["text", "kind"], sentences(50))
    first, done = passes(path, tokenizer)
    assert done == ["read", "tokenize"] and isinstance(first.examples.inputs.ids.base, np.memmap)

    moved = path.rename(tmp_path / "other.csv")
    again, done = passes(moved, tokenizer, metrics=["f1_macro"], target_length=8)
    assert (done, again.fingerprint, again.split[0].place) == ([], first.fingerprint, f"{moved}, line 2")
    assert passes(moved, tokenizer.extended(["é"]))[1] == passes(moved, tokenizer, input_length=5)[1] == ["tokenize"]
    assert passes(moved, tokenizer, input="{text}")[1] == ["read", "tokenize"]

    stamp = moved.stat()
    moved.write_bytes(moved.read_bytes().replace(b"fruit", b"fruiz", 1))
    os.utime(moved, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    changed, done = passes(moved, tokenizer)
    assert done == ["read", "tokenize"] and changed.fingerprint != first.fingerprint


def test_a_damaged_or_deleted_cache_is_rebuilt(tmp_path, tokenizer, work):
    path = write_csv(tmp_path / "rows.csv", ["text", "kind"], sentences(50))
    expected = prepared(path, tokenizer).splits["train"].examples.inputs.ids.tolist()
    (file,) = tmp_path.glob("cache/splits/*/inputs-ids.i4")
    file.write_bytes(b"\7" + file.read_bytes()[1:])
    examples = prepared(path, tokenizer).splits["train"].examples
    shutil.rmtree(tmp_path / "cache")
    assert examples.inputs.ids.tolist() == expected and work == ["read", "tokenize", "tokenize"]
    assert prepared(path, tokenizer).splits["train"].examples.inputs.ids.tolist() == expected


def test_chunks_change_neither_tokens_nor_findings(tmp_path, tokenizer, work, monkeypatch):
    rows = [*sentences(40), ("", "é"), ("fox " * 30 + "ü", "tool"), *sentences(9, seed=1), ("", "tool")]
    path = write_csv(tmp_path / "rows.csv", ["text", "kind"], rows)
    whole = prepared(path, tokenizer, input_length=20).splits["train"]
    monkeypatch.setenv("SPANLOOM_CACHE", str(tmp_path / "other"))
    monkeypatch.setattr(encoding, "_CHARACTERS_AT_ONCE", 300)
    monkeypatch.setattr("spanloom.tasks.record_store._RECORDS_AT_ONCE", 7)
    pieces = prepared(path, tokenizer, input_length=20).splits["train"]
    assert (pieces.fingerprint, pieces.statistics, list(pieces.split)) == (
        whole.fingerprint,
        whole.statistics,
        list(whole.split),
    )
    assert [pieces.examples[row].input.tolist() for row in range(52)] == [
        whole.examples[r].input.tolist() for r in range(52)
    ]
    assert (whole.statistics.empty["text"].count, whole.statistics.empty["text"].first) == (2, 40)


@pytest.mark.slow
def test_no_row_is_held_in_memory(tmp_path, tokenizer, work):
    held = []
    for count in (10, 500, 5000):
        path = write_csv(tmp_path / "rows.csv", ["text", "kind"], [(f"fox {n}", "tool") for n in range(count)])
        tracemalloc.start()
        data = prepared(path, tokenizer, validation=0.1)
        check_task("t", data.settings, data.splits, tokenizer)
        gc.collect()
        held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert held[2] - held[1] < 4 * 4500  # less than one id for each further row


def test_a_cache_that_cannot_be_written_only_warns(tmp_path, tokenizer, monkeypatch, said):
    path = write_csv(tmp_path / "rows.csv", ["text", "kind"], sentences(5))
    monkeypatch.setenv("SPANLOOM_CACHE", str(path / "below a file"))
    assert len(prepared(path, tokenizer).splits["train"].examples) == 5 and "nothing is cached" in said()


def test_entries_that_were_long_unused_are_dropped(tmp_path, monkeypatch):
    monkeypatch.setenv("SPANLOOM_CACHE", str(tmp_path))
    old, used = (cache.cached("splits", key, lambda folder: {}).folder for key in "ab")
    (notes := tmp_path / "splits" / "notes.txt").touch()
    for path in (old, used, notes):
        os.utime(path, (0, time.time() - 31 * 86400))
    cache.cached("splits", "b", None)
    cache._writable.cache_clear()
    cache.cache_place("splits", "c")
    assert (old.exists(), used.exists(), notes.exists()) == (False, True, True)
