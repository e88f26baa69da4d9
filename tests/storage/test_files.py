"""Atomic writes under failed renames, kills and concurrent writers."""

import errno
import os
import subprocess
import sys

import pytest

from spanloom.errors import InputError
from spanloom.storage.files import atomic_file, atomic_folder, fill_folder, write_lines
from spanloom.storage.temporary_names import recover_folder
from tests.helpers import write_files

REPLACE_AND_DIE = """
import os, pathlib, sys
from spanloom.storage.files import atomic_folder

with atomic_folder(pathlib.Path(sys.argv[1])) as folder:
    (folder / "a").write_text("new")
    os.replace = lambda *_: os._exit(9)
"""


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()}


def fail_renames(monkeypatch, numbers):
    """Make the renames with these numbers fail, counting from 1."""
    calls = []

    def rename(source, target, replace=os.replace):
        calls.append(source)
        if len(calls) in numbers:
            raise OSError(errno.EIO, "rename failed")
        replace(source, target)

    monkeypatch.setattr(os, "rename", rename)
    monkeypatch.setattr(os, "replace", rename)


@pytest.mark.parametrize("failing", [{1}, {2}, {2, 3}])
def test_a_failed_rename_keeps_the_old_folder(tmp_path, monkeypatch, failing):
    write_files(tmp_path, {"model/a": "old"})
    with monkeypatch.context() as patch, pytest.raises(OSError, match="rename failed"):
        fail_renames(patch, failing)
        with atomic_folder(tmp_path / "model") as folder:
            (folder / "a").write_text("new")
    if 3 in failing:  # Putting the old folder back has failed too.
        recover_folder(tmp_path)
    assert contents(tmp_path) == {"model/a": "old"}


def test_the_next_writer_restores_the_folder_that_a_killed_one_had_moved_aside(tmp_path):
    write_files(tmp_path, {"model/a": "old"})
    assert subprocess.run([sys.executable, "-c", REPLACE_AND_DIE, tmp_path / "model"]).returncode == 9
    with atomic_folder(tmp_path / "model"):
        assert contents(tmp_path) == {"model/a": "old"}


def test_two_writers_of_a_path_both_succeed_and_the_last_wins(tmp_path):
    with atomic_file(tmp_path / "file") as first:
        first.write_text("first")
        write_lines(tmp_path / "file", ["second"])
    with atomic_folder(tmp_path / "folder") as first:
        (first / "a").write_text("first")
        with atomic_folder(tmp_path / "folder") as second:
            (second / "b").write_text("second")
    assert contents(tmp_path) == {"file": "first", "folder/a": "first"}


def test_recovery_spares_the_file_of_a_live_writer(tmp_path, monkeypatch):
    with atomic_file(tmp_path / "report.html") as partial:
        partial.write_text("report")
        (tmp_path / ".from an earlier release.partial").touch()
        monkeypatch.setattr(os, "getpid", lambda: 1)  # From here on, the writer looks like another process.
        recover_folder(tmp_path)
    assert contents(tmp_path) == {"report.html": "report"}


@pytest.mark.parametrize("exists", [False, True])
def test_two_exports_to_one_folder_are_never_mixed(tmp_path, exists):
    out = tmp_path if exists else tmp_path / "out"
    with pytest.raises(InputError, match="Another process"), fill_folder(out) as first:
        write_files(first, {"a": "first", "b": "first"})
        with fill_folder(out) as second:
            write_files(second, {"b": "second"})
    assert contents(out) == {"b": "second"}


def test_a_failed_rename_leaves_a_folder_that_was_being_filled_empty(tmp_path, monkeypatch):
    fail_renames(monkeypatch, {2})
    with pytest.raises(OSError, match="rename failed"), fill_folder(tmp_path) as folder:
        write_files(folder, {"a": "", "b": ""})
    assert not list(tmp_path.iterdir())
