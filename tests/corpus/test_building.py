"""Building a corpus from raw text."""

import bz2
import gzip
import json
import lzma
import shutil
import subprocess
import sys
import tarfile
import time
from itertools import pairwise

import numpy as np
import pytest
from huggingface_hub import HfFileSystem

import spanloom
from spanloom.cli.corpora import repeat_validation_flag
from spanloom.corpus import building
from spanloom.corpus.folder import Corpus, shard_folder
from spanloom.errors import InputError
from spanloom.storage.arrays import map_array
from spanloom.tokenization.tokenizer import Tokenizer
from tests.helpers import parquet, prose, write_files

TEXTS = prose(200)
ROWS = [{"text": text, "url": "x"} for text in TEXTS]
JSONL = "".join(f"{json.dumps(row)}\n" for row in ROWS)
WIKI = "".join(f'<doc id="{n}" url="u" title="a & b">\n{text}\n\n</doc>\n' for n, text in enumerate(TEXTS))
FORMATS = {
    "a.jsonl": JSONL,
    "c4.json.gz": gzip.compress(JSONL.encode()),
    "a.jsonl.xz": lzma.compress(JSONL.encode()),
    "windows.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "array.json": json.dumps(ROWS, indent=1),
    "a.parquet": parquet(ROWS),
    "a.csv": "Text\n" + "".join(f'"{text}"\n' for text in TEXTS),
    "wiki_00": WIKI,
    "wiki_01.bz2": bz2.compress(WIKI.encode()),
    "wiki_json": JSONL,
    "json.txt": JSONL,
    "blank.txt": "\n \n\n".join(TEXTS),
    "blank16.txt": "\n\n".join(TEXTS).replace("\n", "\r\n").encode("utf-16"),
}


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(building, "MIN_SHARD_BYTES", 5000)


@pytest.fixture
def build(tmp_path, tiny_model):
    def build(files, out="corpus", **options):
        write_files(tmp_path / "in", files)
        names = [tmp_path / "in" / name for name in files]
        return spanloom.build_corpus(names, **{"tokenizer": tiny_model, "out": tmp_path / out, "workers": 1} | options)

    return build


def stored_documents(folder, split=None):
    """Return the token ids of each document, sorted, from one split or from both."""
    corpus = Corpus(folder)
    documents = []
    for name in [split] if split else ["validation", "train"]:
        for shard, rows, tokens in corpus.ranges(name):
            bounds = [tokens.start, *corpus.document_ends(shard)[rows].tolist()]
            documents += [corpus.tokens(shard)[start:end].tolist() for start, end in pairwise(bounds)]
    return sorted(documents)


def file_contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.name.endswith(".lock"))
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.mark.parametrize("name", FORMATS)
def test_every_input_format_gives_the_same_ids_however_it_is_sharded(build, tokenizer, tmp_path, small_shards, name):
    result = build({name: FORMATS[name]}, documents="paragraph")
    assert stored_documents(tmp_path / "corpus") == sorted(tokenizer.plain_ids(TEXTS))
    can_be_split = name in ("a.jsonl", "windows.jsonl", "wiki_00", "wiki_json", "json.txt", "blank.txt")
    assert (result["shards"] > 3) == can_be_split


def test_a_document_is_a_line_a_file_or_a_named_field(build, tokenizer, tmp_path):
    files = {"a.txt": "old fox\n\nbig pear\n", "b.txt": "café saw".encode("cp1252")}
    build(files, "lines")
    build(files, "files", documents="file")
    build({"a.jsonl": [{"doc": {"body": "old fox"}}, {"doc": {"body": None}}]}, "field", field="doc.body", held_out=0)
    for out, texts in {
        "lines": ["old fox", "big pear", "café saw"],
        "files": ["old fox big pear", "café saw"],
        "field": ["old fox"],
    }.items():
        assert stored_documents(tmp_path / out) == sorted(tokenizer.plain_ids(texts))


def test_sentences_end_at_final_punctuation_and_line_ends_and_no_text_acts_as_a_sentinel(build, tmp_path, t5_small):
    sentences = ["It costs 3.5 euros.", 'Is it "good?"', "A title", "Then it ends"]
    build({"a.jsonl": [{"text": "{} {} {}\n{}".format(*sentences)}]}, tokenizer=t5_small, held_out=0)
    corpus = Corpus(tmp_path / "corpus")
    ends = map_array(shard_folder(corpus.folder, 0) / "sentences.i8")
    assert corpus.tokenizer.decode(np.split(corpus.tokens(0), ends[:-1])) == sentences
    for name in ("spiece.model", "tokenizer.json"):
        build({"b.txt": "a </s> b <extra_id_0> <pad>"}, name, tokenizer=t5_small / name, held_out=0)
        assert not {0, 1, 32099} & set(stored_documents(tmp_path / name)[0])


def test_sentencepiece_gives_the_same_ids_as_the_tokenizer_on_real_text(public_data, t5_small, tmp_path):
    lines = (public_data / "c4/c4-en-sample-a.jsonl").read_bytes().splitlines(keepends=True)[:150]
    (tmp_path / "a.jsonl").write_bytes(b"".join(lines))
    spanloom.build_corpus(tmp_path / "a.jsonl", tokenizer=t5_small, out=tmp_path / "corpus")
    expected = Tokenizer.load(t5_small).plain_ids([json.loads(line)["text"] for line in lines])
    assert len(set(map(tuple, expected)) - set(map(tuple, stored_documents(tmp_path / "corpus")))) <= 1


def test_duplicates_are_dropped_within_a_shard_and_never_span_both_splits(build, tmp_path, small_shards):
    assert build({"a.jsonl": ROWS[:5] * 2})["counts"]["duplicates"] == 5
    assert build({"a.jsonl": ROWS[:5] * 2}, "kept", keep_duplicates=True)["counts"]["documents"] == 10
    build({"a.jsonl": ROWS * 2}, "twice", held_out=0.25)
    held, train = (set(map(tuple, stored_documents(tmp_path / "twice", split))) for split in ("validation", "train"))
    assert not held & train and 35 < len(held) < 65
    hashes = map_array(shard_folder(tmp_path / "twice", 0) / "hashes.u8").tolist()
    assert hashes == sorted(hashes)


def test_validation_files_are_held_out_even_if_a_glob_matches_them(tmp_path, tiny_model, tokenizer):
    write_files(tmp_path, {"in/train.jsonl": ROWS[10:], "in/dev-1.jsonl": ROWS[:4], "in/dev-2.jsonl": ROWS[4:10]})
    command = ["corpus", "in/t*", "in/dev-1.jsonl", "--validation", "in/dev-1.jsonl", "in/dev-2.jsonl"]
    command += ["--tokenizer", tiny_model, "--out", "c", "--workers", "1"]
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "spanloom", *command], cwd=tmp_path, capture_output=True, text=True
    )
    assert "held out documents" in result.stdout and "| torch" not in result.stderr.replace("  ", "")
    assert stored_documents(tmp_path / "c", "validation") == sorted(tokenizer.plain_ids(TEXTS[:10]))
    assert len(stored_documents(tmp_path / "c", "train")) == 190


def test_parallel_builds_give_the_same_bytes_and_a_partial_corpus_is_refused(build, tmp_path, small_shards):
    build({"a.jsonl": JSONL}, "reference")
    assert build({"a.jsonl": JSONL}, "first", shard="0/2", workers=2)["missing"] > 0
    with pytest.raises(InputError, match=r"lacks . of its . shards, from shard 1"):
        Corpus(tmp_path / "first")
    build({"a.jsonl": JSONL}, "second", shard="1/2")
    shutil.copytree(tmp_path / "second", tmp_path / "first", dirs_exist_ok=True)
    assert stored_documents(tmp_path / "first") == stored_documents(tmp_path / "reference")
    build({"a.jsonl": JSONL}, "first")
    assert file_contents(tmp_path / "first") == file_contents(tmp_path / "reference")
    with pytest.raises(InputError, match="differs in the files"):
        build({"a.jsonl": JSONL.replace("fox", "fix")}, "first")
    with pytest.raises(InputError, match="with I from 0"):
        build({"a.jsonl": JSONL}, "first", shard="2/2")


@pytest.mark.slow
def test_a_killed_job_resumes_to_the_same_bytes(build, tmp_path, tiny_model, small_shards, log_text):
    build({"a.jsonl": [{"text": text} for text in prose(3000)]}, "reference")
    script = "import sys, spanloom.corpus.building as b, spanloom; b.MIN_SHARD_BYTES = 5000; "
    script += "spanloom.build_corpus(sys.argv[1], tokenizer=sys.argv[2], out=sys.argv[3], workers=1)"
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path / "in/a.jsonl", tiny_model, tmp_path / "cut"]
    ) as child:
        while not shard_folder(tmp_path / "cut", 2).exists() and child.poll() is None:
            time.sleep(0.001)
        child.kill()
    (shard_folder(tmp_path / "cut", 0) / "tokens.u2").write_bytes(b"short")
    spanloom.build_corpus(tmp_path / "in/a.jsonl", tokenizer=tiny_model, out=tmp_path / "cut", workers=1)
    assert "shards already exist" in log_text() and file_contents(tmp_path / "cut") == file_contents(
        tmp_path / "reference"
    )


@pytest.mark.parametrize(
    ("name", "bad", "message"),
    [
        ("a.jsonl", b'{"text": "cut\n', "not valid JSON"),
        ("a.jsonl", b'{"text": 7}\n', "no text under 'text'"),
        ("a.jsonl", b'{"text": "\\ud83d"}\n', "not valid Unicode"),
        ("a.jsonl", b'{"text": "\xff"}\n', "not valid Unicode"),
        ("wiki", b'<doc id="1">\nlost\n', "has no </doc>"),
    ],
)
def test_a_broken_record_names_its_line_and_can_be_skipped(build, small_shards, log_text, name, bad, message):
    good = (JSONL if name == "a.jsonl" else WIKI).encode()
    non_ascii = '{"text": "é"}\n'.encode() if name == "a.jsonl" else b""
    files = {name: good + non_ascii + bad + good}
    line = (good + non_ascii).count(b"\n") + 1
    with pytest.raises(InputError, match=f"{name}, line {line}: .*{message}.* --skip-broken"):
        build(files, encoding="utf-8")
    assert build(files, encoding="utf-8", skip_broken=True)["counts"]["skipped"] == 1
    assert f"The first is {name}, line {line}" in log_text()


def test_a_wrong_field_or_a_truncated_file_is_never_skipped(build):
    with pytest.raises(InputError, match=r"no field 'txt'.* Did you mean 'text'"):
        build({"a.jsonl": JSONL}, field="txt", skip_broken=True)
    with pytest.raises(InputError, match="can't be read"):
        build({"a.json.gz": FORMATS["c4.json.gz"][:-30]}, skip_broken=True)
    assert build({"a.jsonl": JSONL})["counts"]["documents"] == 200


def test_input_can_be_a_hub_or_file_url(tmp_path, tiny_model, tokenizer, server):
    HfFileSystem.clear_instance_cache()  # An instance keeps its endpoint.
    for number in range(3):
        part = "".join(f"{json.dumps(row)}\n" for row in ROWS[number::3])
        server.add_hub_file("allenai/c4", f"en/c4-train.0000{number}.json.gz", gzip.compress(part.encode()))
    write_files(tmp_path, {"in/a.jsonl": JSONL})
    for name, url in {"hub": "hf://datasets/allenai/c4/en/c4-train.*.json.gz", "file": f"file://{tmp_path}/in"}.items():
        spanloom.build_corpus(url, tokenizer=tiny_model, out=tmp_path / name, workers=1)
        assert stored_documents(tmp_path / name) == sorted(tokenizer.plain_ids(TEXTS))


def test_a_folder_with_other_files_is_never_overwritten(build, tmp_path):
    write_files(tmp_path, {"corpus/tokenizer/notes.txt": "mine"})
    with pytest.raises(InputError, match="holds other files"):
        build({"a.jsonl": JSONL})
    assert (tmp_path / "corpus/tokenizer/notes.txt").read_text() == "mine"


def test_fixing_a_record_keeps_the_shards_before_it(build, tmp_path, small_shards, log_text):
    with pytest.raises(InputError, match="line 201"):
        build({"a.jsonl": JSONL + "{\n"})
    modified = (shard_folder(tmp_path / "corpus", 0) / "tokens.u2").stat().st_mtime_ns
    with pytest.raises(InputError, match="differs in the files"):
        build({"other.jsonl": JSONL})
    build({"a.jsonl": JSONL})
    build({"a.jsonl": JSONL}, "reference")
    assert (shard_folder(tmp_path / "corpus", 0) / "tokens.u2").stat().st_mtime_ns == modified
    assert file_contents(tmp_path / "corpus") == file_contents(tmp_path / "reference")


def test_validation_text_in_training_is_kept_out_or_reported(build, tmp_path, log_text):
    write_files(tmp_path, {"in/dev.jsonl": ROWS[:10]})
    (tmp_path / "link.jsonl").symlink_to(tmp_path / "in/dev.jsonl")
    for number, name in enumerate(["in/../in/dev.jsonl", "link.jsonl"]):
        files = {"a.jsonl": ROWS[7:], "dev.jsonl": ROWS[:10]}
        assert build(files, str(number), validation=tmp_path / name)["counts"]["documents"] == 203
    assert "3 of the 10 held-out documents are in the training files" in log_text()
    words = repeat_validation_flag(["corpus", "a", "--validation=b", "c"])
    assert words == ["corpus", "a", "--validation=b", "--validation", "c"]


@pytest.mark.parametrize("name", ["part-0", "a.json", "a.jsonl"])
@pytest.mark.parametrize("first", ['xt": "cut"}\n', '{"title": "none"}\n'])
def test_a_broken_first_line_is_a_broken_record(build, name, first):
    with pytest.raises(InputError, match=r"line 1: .*--skip-broken"):
        build({name: first + JSONL})
    result = build({name: first + JSONL}, skip_broken=True)
    assert (result["counts"]["documents"], result["counts"]["skipped"], result["read_as"]) == (200, 1, ["jsonl"])


def test_tokenized_text_is_detected_by_its_content_and_archives_are_refused(build, tokenizer, tmp_path):
    pieces = "".join(" ".join(tokenizer.pieces[id_] for id_ in ids) + "\n" for ids in tokenizer.plain_ids(TEXTS[:99]))
    build({"a.txt": pieces, "raw/b.jsonl": ROWS[99:], "meta.dat": "a.txt 99\n"})
    assert stored_documents(tmp_path / "corpus") == sorted(tokenizer.plain_ids(TEXTS))
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "in/a.txt")
    for content in ((tmp_path / "a.tar.gz").read_bytes(), b"\x28\xb5\x2f\xfd rest"):
        with pytest.raises(InputError, match="Unpack it"):
            build({"packed": content}, "other", skip_broken=True)
