"""Downloading data sets, from a test server on the loopback interface."""

import hashlib
import io
import json
import random
import zipfile
from dataclasses import replace

import pytest

import spanloom
from spanloom.api.builtins import download_data
from spanloom.errors import InputError
from spanloom.progress import SILENT
from spanloom.readers.files import find_files
from spanloom.storage.download import DownloadError, download
from spanloom.storage.outages import OutageError
from spanloom.tasks.benchmarks.catalogue import DATASETS
from tests.helpers import builtin_splits, parquet, sentences, write_files

CONTENT = random.Random(0).randbytes(5000)
SHA256 = hashlib.sha256(CONTENT).hexdigest()
ROW = {"premise": "old fox", "hypothesis": "a fox", "label": "entailment"}
RTE = "/dl.fbaipublicfiles.com/glue/superglue/data/v2/RTE.zip"


def fetch(server, folder, sha256=SHA256):
    return download(f"{server.url}/file", folder, sha256, SILENT).read_bytes()


@pytest.mark.parametrize("sha256", [SHA256, None])
@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_download_resumes_where_it_stopped(server, tmp_path, sha256, ranges):
    server.files["/file"] = CONTENT
    server.faults = [("cut", 1000), 503, ("cut", 1500)]
    server.supports_ranges = ranges
    assert fetch(server, tmp_path, sha256) == CONTENT
    requested_ranges = [header for _, header in server.downloads]
    assert requested_ranges == [None, "bytes=1000-", "bytes=1000-", f"bytes={2500 if ranges else 1500}-"]


def test_a_later_command_resumes_but_never_joins_two_versions(server, tmp_path):
    for second_version, folder in ((CONTENT, "a"), (CONTENT[::-1], "b")):
        server.files["/file"] = CONTENT
        server.faults = [("cut", 1000), *[500] * 4]
        with pytest.raises(OutageError, match="answers 500"):
            fetch(server, tmp_path / folder, None)
        server.files["/file"] = second_version
        assert fetch(server, tmp_path / folder, None) == second_version and server.downloads[-1][1] == "bytes=1000-"


@pytest.mark.parametrize(
    ("content", "message"),
    [(CONTENT[1:], "published checksum"), (b"<!DOCTYPE html><p>Quota", "a web page"), (None, "404")],
)
def test_a_wrong_file_is_not_kept(server, tmp_path, content, message):
    server.files["/file"] = content
    with pytest.raises(DownloadError, match=message):
        fetch(server, tmp_path / "folder")
    assert not list(tmp_path.rglob("*.*"))


@pytest.fixture
def published_rte(server, monkeypatch):
    """Serve a small archive in the publisher's layout, and expect its checksum in place of the real one."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name in (
            "RTE/train.jsonl",
            "RTE/val.jsonl",
            "RTE/test.jsonl",
            "__MACOSX/RTE/._val.jsonl",
            "../../out.jsonl",
        ):
            archive.writestr(name, f"{json.dumps(ROW)}\n" * 4)
    server.files[RTE] = content.getvalue()
    sha256 = hashlib.sha256(content.getvalue()).hexdigest()
    dataset = DATASETS["superglue/rte"]
    splits = {
        split: source._replace(downloads=[source.downloads[0]._replace(sha256=sha256)])
        for split, source in dataset.splits.items()
    }
    monkeypatch.setitem(DATASETS, "superglue/rte", replace(dataset, splits=splits))


def test_data_get_unpacks_the_published_archive_once(server, data, published_rte):
    for _ in range(2):
        assert [entry["split"] for entry in download_data(["super_glue_rte_v102"])] == ["train", "validation", "test"]
    files = sorted(str(path.relative_to(data)) for path in data.parent.rglob("*") if path.is_file())
    assert (
        files == [f"superglue/RTE/{split}.jsonl" for split in ("test", "train", "val")] and len(server.downloads) == 1
    )


def test_a_run_downloads_missing_data(server, data, published_rte, tiny_model, tmp_path):
    results = spanloom.run({"model": tiny_model, "train": {"task": "superglue/rte", "steps": 1}}, out=tmp_path / "run")
    assert [(score["task"], score["examples"]) for score in results["scores"]] == [("superglue/rte", 4)] * 2
    assert (tmp_path / "run/eval/test/superglue_rte-metrics.jsonl").is_file()


def test_the_hub_is_used_when_the_publisher_fails(server, data):
    server.files[RTE] = b"another file than the published one"
    for shard in range(3):
        server.add_hub_file(
            "aps/super_glue", f"rte/validation-0000{shard}-of-00003.parquet", parquet([ROW | {"label": 0}])
        )
    server.add_hub_file("aps/super_glue", "rte/train-00000-of-00001.parquet", b"not wanted")
    assert len(builtin_splits("superglue/rte", ["validation"])["validation"]) == 3
    assert len([path for path in data.rglob("*") if path.is_file()]) == 3


def test_data_get_replaces_a_stand_in_and_uses_no_shard_until_all_are_downloaded(server, data):
    write_files(data, {"e-snli/dev.tsv": "unique_key\tlabel\tpremise\thypothesis\texplanation1\n1\t0\tP\tH\te\n"})
    for name in ("0000", "0001"):
        rows = parquet([ROW | {"label": 0, "explanation_1": name}])
        server.add_hub_file("esnli/esnli", f"plain_text/validation/{name}.parquet", rows, "refs/convert/parquet")
    server.faults = [None, 403]
    with pytest.raises(InputError, match="answers 403"):
        download_data(["esnli"], ["validation"])
    assert builtin_splits("esnli", ["validation"])["validation"].note
    download_data(["esnli"], ["validation"])
    split = builtin_splits("esnli", ["validation"])["validation"]
    assert (len(split), split.note, len(server.downloads)) == (2, "", 3)


@pytest.mark.parametrize(("status", "exit_code"), [(503, 1), (403, 2)])
def test_an_outage_of_the_publisher_is_worth_a_retry_and_a_refusal_is_not(
    server, data, published_rte, status, exit_code
):
    for fetch_rte in (lambda: builtin_splits("superglue/rte"), lambda: download_data(["superglue/rte"])):
        server.faults = [status] * 20
        with pytest.raises(spanloom.SpanloomError, match=f"answers {status}") as caught:
            fetch_rte()
        assert caught.value.exit_code == exit_code
    server.faults = []
    assert builtin_splits("superglue/rte")


def test_offline_gives_manual_instructions_and_writes_nothing(data):
    with pytest.raises(InputError) as error:
        builtin_splits("squad", ["validation"])
    assert f"dataset/dev-v1.1.json as {data}/squad/dev-v1.1.json" in str(error.value)
    assert (
        f"validation-*.parquet from https://huggingface.co/datasets/rajpurkar/squad into {data}/squad/plain_text"
        in str(error.value)
    )
    assert not data.exists()


def test_a_run_continues_if_the_test_split_is_unavailable(data, tiny_model, tmp_path, log_text):
    write_files(data, {f"superglue/RTE/{split}.jsonl": [ROW] for split in ("train", "val")})
    results = spanloom.run({"model": tiny_model, "train": {"task": "superglue/rte", "steps": 1}}, out=tmp_path / "run")
    assert [score["split"] for score in results["scores"]] == ["validation"] and "will not be tested" in log_text()


def test_hf_paths_take_globs_and_work_offline_once_cached(server, monkeypatch):
    for name in ("data/train-1.parquet", "data/train-0.parquet", "data/test-0.parquet", "data/old/train-2.parquet"):
        server.add_hub_file("me/rows", name, parquet([{"text": text, "kind": name} for text, _ in sentences(2)]))
    files = find_files("hf://datasets/me/rows/data/train-*.parquet")
    assert [file.name for file in files] == ["train-0.parquet", "train-1.parquet"]
    assert files[0].read_bytes() == server.files["/datasets/me/rows/resolve/main/data/train-0.parquet"]
    for path, message in (
        ("me/rows/data/dev.csv", "has no file data/dev.csv"),
        ("me/x/a.csv", "answers 404"),
        ("me", "Write hf://"),
    ):
        with pytest.raises(InputError, match=message):
            find_files(f"hf://datasets/{path}")
    monkeypatch.setenv("SPANLOOM_OFFLINE", "1")
    assert find_files("hf://datasets/me/rows/data/train-*.parquet") == files


def test_the_checksums_are_those_of_the_real_files(public_data):
    downloads = {
        file for dataset in DATASETS.values() for source in dataset.splits.values() for file in source.downloads
    }
    present = [file for file in downloads if not file.url.endswith(".zip") and (public_data / file.path).is_file()]
    assert len(present) >= 6
    for file in present:
        assert hashlib.sha256((public_data / file.path).read_bytes()).hexdigest() == file.sha256, file.path
