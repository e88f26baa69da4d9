"""A split is read and tokenized once, and again only when something that decides its tokens changes."""

import gc
import os
import shutil
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from spanloom.planning.data_checks import check_task
from spanloom.planning.task_data import TaskData
from spanloom.storage import cache
from spanloom.tasks import loading, record_store
from spanloom.tasks.settings import TaskSettings
from tests.helpers import TINY, sentences, write_csv


@pytest.fixture
def data_passes(tmp_path, monkeypatch):
    """Use an empty cache, and return a list that records each pass over the data: "read" or "tokenize"."""
    monkeypatch.setenv("SPANLOOM_CACHE", str(tmp_path / "cache"))
    passes = []
    for module, name, label in ((loading, "write_store", "read"), (record_store.Split, "chunks", "tokenize")):

        def counted(*args, function=getattr(module, name), label=label):  # noqa: B008
            passes.append(label)
            return function(*args)

        monkeypatch.setattr(module, name, counted)
    return passes


def load_and_encode(path, tokenizer, **kwargs):
    settings = TaskSettings(**{"train": str(path), "input": "kind: {text}", "target": "{kind}"} | kwargs)
    return TaskData.encode("t", settings, loading.load_splits("t", settings), TINY, tokenizer)


def test_the_cache_key_has_the_content_template_and_tokenizer_but_not_the_path(tmp_path, tokenizer, data_passes):
    def load(*args, **kwargs):
        data_passes.clear()
        return load_and_encode(*args, **kwargs).splits["train"], list(data_passes)

    path = write_csv(tmp_path / "rows.csv", ["text", "kind"], sentences(50))
    first, passes = load(path, tokenizer)
    assert passes == ["read", "tokenize"] and isinstance(first.examples.inputs.ids.base, np.memmap)

    moved = path.rename(tmp_path / "other.csv")
    again, passes = load(moved, tokenizer, metrics=["f1_macro"], target_length=8)
    assert (passes, again.fingerprint, again.split[0].location) == ([], first.fingerprint, f"{moved}, line 2")
    assert load(moved, tokenizer.extended(["é"]))[1] == load(moved, tokenizer, input_length=5)[1] == ["tokenize"]
    assert load(moved, tokenizer, input="{text}")[1] == ["read", "tokenize"]

    stat = moved.stat()
    moved.write_bytes(moved.read_bytes().replace(b"fruit", b"fruiz", 1))
    os.utime(moved, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    changed, passes = load(moved, tokenizer)
    assert passes == ["read", "tokenize"] and changed.fingerprint != first.fingerprint


def test_a_damaged_or_deleted_cache_is_rebuilt(tmp_path, tokenizer, data_passes):
    path = write_csv(tmp_path / "rows.csv", ["text", "kind"], sentences(50))
    expected = load_and_encode(path, tokenizer).splits["train"].examples.inputs.ids.tolist()
    (file,) = tmp_path.glob("cache/splits/*/inputs-ids.i4")
    file.write_bytes(b"\7" + file.read_bytes()[1:])
    examples = load_and_encode(path, tokenizer).splits["train"].examples
    shutil.rmtree(tmp_path / "cache")
    assert examples.inputs.ids.tolist() == expected and data_passes == ["read", "tokenize", "tokenize"]
    assert load_and_encode(path, tokenizer).splits["train"].examples.inputs.ids.tolist() == expected


def test_chunks_change_neither_tokens_nor_statistics(tmp_path, tokenizer, data_passes, monkeypatch):
    rows = [*sentences(40), ("", "é"), ("fox " * 30 + "ü", "tool"), *sentences(9, seed=1), ("", "tool")]
    path = write_csv(tmp_path / "rows.csv", ["text", "kind"], rows)
    unchunked = load_and_encode(path, tokenizer, input_length=20).splits["train"]
    monkeypatch.setenv("SPANLOOM_CACHE", str(tmp_path / "other"))
    monkeypatch.setattr(record_store, "_BYTES_AT_ONCE", 300)
    chunked = load_and_encode(path, tokenizer, input_length=20).splits["train"]
    assert chunked.fingerprint == unchunked.fingerprint
    assert chunked.statistics == unchunked.statistics
    assert list(chunked.split) == list(unchunked.split)
    for row in range(52):
        assert chunked.examples[row].input.tolist() == unchunked.examples[row].input.tolist()
    assert (unchunked.statistics.empty["text"].count, unchunked.statistics.empty["text"].first) == (2, 40)


@pytest.mark.slow
def test_no_row_is_held_in_memory(tmp_path, tokenizer, data_passes):
    memory = []
    for count in (10, 500, 5000):
        path = write_csv(tmp_path / "rows.csv", ["text", "kind"], [(f"fox {n}", "tool") for n in range(count)])
        tracemalloc.start()
        data = load_and_encode(path, tokenizer, validation=0.1)
        check_task("t", data.settings, data.splits, tokenizer)
        gc.collect()
        memory.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert memory[2] - memory[1] < 4 * 4500  # less than one id for each further row


def test_a_cache_that_cannot_be_written_only_warns(tmp_path, tokenizer, monkeypatch, log_text):
    path = write_csv(tmp_path / "rows.csv", ["text", "kind"], sentences(5))
    monkeypatch.setenv("SPANLOOM_CACHE", str(path / "below a file"))
    assert len(load_and_encode(path, tokenizer).splits["train"].examples) == 5 and "nothing is cached" in log_text()


def test_entries_that_were_long_unused_are_dropped(tmp_path, monkeypatch):
    monkeypatch.setenv("SPANLOOM_CACHE", str(tmp_path))
    old, used = (cache.get_or_build("splits", key, lambda folder: {}).folder for key in "ab")
    notes = tmp_path / "splits" / "notes.txt"
    notes.touch()
    for path in (old, used, notes):
        os.utime(path, (0, time.time() - 31 * 86400))
    cache.get_or_build("splits", "b", None)
    cache._prepare_folder.cache_clear()
    cache.cache_path("splits", "c")
    assert (old.exists(), used.exists(), notes.exists()) == (False, True, True)


def test_the_code_fingerprint_covers_the_packages_that_turn_files_into_tokens():
    assert {"tasks", "readers", "tokenization"} <= set(loading.FINGERPRINTED_PACKAGES)
    for package in loading.FINGERPRINTED_PACKAGES:
        assert (Path(loading.__file__).parent.parent / package / "__init__.py").is_file()


def test_a_detected_encoding_is_logged_on_a_cache_hit_too(tmp_path, tokenizer, data_passes, log_text):
    path = tmp_path / "rows.csv"
    path.write_text("text,kind\nold fox,animal\n", encoding="utf-16")
    for times in (1, 2):
        load_and_encode(path, tokenizer)
        assert log_text().count(f"{path} is read as UTF-16") == times
    assert data_passes == ["read", "tokenize"]
