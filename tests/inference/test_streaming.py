"""Tests of predicting for files and pipes a chunk at a time."""

import csv
import gzip
import json
import os
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import openpyxl
import pytest
from typer.testing import CliRunner

import spanloom
from spanloom.cli.app import app
from spanloom.errors import InputError
from spanloom.inference import file_job
from spanloom.inference.chunks import ChunkLimits
from spanloom.kernels.library import kernels_available
from spanloom.readers import files, pipes
from spanloom.readers.files import TextFile
from spanloom.readers.pipes import open_pipe
from tests.helpers import parquet, sentences
from tests.sample_runs import conll_text

TEXTS = [text for text, _ in sentences(10)]


def sample_files(texts):
    rows = [{"id": number, "text": text} for number, text in enumerate(texts)]
    return {
        "a.txt": "".join(f"{text}\n" for text in texts).encode(),
        "a.csv": ("id,text\n" + "".join(f"{row['id']},{row['text']}\n" for row in rows)).encode(),
        "a.tsv": ("id\ttext\n" + "".join(f"{row['id']}\t{row['text']}\n" for row in rows)).encode(),
        "a.jsonl": "".join(f"{json.dumps(row)}\n" for row in rows).encode(),
        "a.parquet": parquet(rows),
    }


def word_table(texts):
    return ("words,tag\n" + conll_text([(text, "") for text in texts], "{word},{tag}")).encode()


def predict(model, name, content, **options):
    predictions, lines = spanloom.load(model).predict_file(TextFile(Path(name), content=content), **options)
    return predictions.outputs, list(lines)


@pytest.mark.parametrize("name", sample_files(TEXTS))
def test_each_format_gives_the_predictions_of_a_list(classifier, small_chunks, tmp_path, name):
    (tmp_path / name).write_bytes(sample_files(TEXTS)[name])
    predictor = spanloom.load(classifier)
    chunks = list(predictor.stream(tmp_path / name))
    expected = predictor.predict(TEXTS)
    assert len(set(expected)) > 1 and [predictions.outputs for predictions, _ in chunks] == [
        expected[start : start + 3] for start in range(0, 10, 3)
    ]
    assert sum(len(lines) for _, lines in chunks) == 10 + name.endswith("sv")


def test_sentences_stay_apart_from_one_chunk_to_the_next(tagger, small_chunks):
    for name, content in {"a.csv": word_table(TEXTS), "a.conll": conll_text(sentences(10)).encode()}.items():
        outputs, lines = predict(tagger, name, content)
        assert outputs == spanloom.load(tagger).predict(TEXTS)
        expected = content.decode().strip().splitlines()
        assert [line.rpartition("," if name == "a.csv" else " ")[0] for line in lines][: len(expected)] == expected


def test_bad_rows_of_a_csv_keep_their_places(classifier, small_chunks, log_text):
    content = b'id,text\n1,old fox\n,\n\n4,a,b\n5,"open\n6,big pear\n7\n8,caf\xe9\n9,"a\nfox"\n\n'
    outputs, lines = predict(classifier, "a.csv", content.replace(b"\xe9", b"e"))
    fox, pear, cafe, last = spanloom.load(classifier).predict(["old fox", "big pear", "cafe", "a\nfox"])
    assert outputs == [fox, "", "", "", "", pear, "", cafe, last]
    rows = [row[:2] for row in csv.reader(lines[1:])]
    assert rows[1:7] == [["", ""], ["", ""], ["4", "a,b"], ["5", '"open'], ["6", "big pear"], ["7", ""]]
    assert log_text().count("could not be read") == 1
    assert "3 of 9 rows could not be read" in log_text() and "a.csv, line 5: it has 3 fields" in log_text()
    file = TextFile(Path("a.csv"), "utf-8", content)
    assert spanloom.load(classifier).predict_file(file)[0].outputs[-2:] == ["", last]


def test_bad_rows_of_other_formats_keep_their_places(classifier, tagger, tmp_path):
    (fox,) = spanloom.load(classifier).predict(["fox"])
    content = b'{"text": "fox"}\n\n{"text": \n{"id": 4}\n{"text": null}\n[1]\n{"text": "fox"}\n\n'
    outputs, lines = predict(classifier, "a.jsonl", content)
    assert outputs == [fox, "", "", "", "", "", fox]
    assert [next(iter(json.loads(line).items())) for line in lines[1:4]] == [
        ("prediction", ""),
        ("unreadable", '{"text":'),
        ("id", 4),
    ]
    lines = TextFile(Path("a.txt"), "utf-8", b"fox\n\xff\nfox\n")
    assert list(spanloom.load(classifier).predict_file(lines)[1]) == [fox, "", fox]
    assert predict(classifier, "a.csv", b"text\nfox\n\nfox\n")[0] == [fox, "", fox]
    assert predict(classifier, "a.csv", b"id,text\r\r\n1,fox\r\r\n2,fox\r\r\n")[0] == [fox, fox]

    workbook = openpyxl.Workbook()
    for row in (["id", "text"], [1, "fox"], [], [3, "fox"]):
        workbook.active.append(row)
    workbook.save(tmp_path / "a.xlsx")
    assert spanloom.load(classifier).predict_file(tmp_path / "a.xlsx")[0].outputs == [fox, "", fox]

    outputs, lines = predict(tagger, "a.conll", b"the O\n\nold O\nfox\n\nthe O\n")
    assert outputs == ["O", "", "O"] and lines[2:4] == ["old O _", "fox _"]


def test_a_file_with_no_readable_row_is_an_error(classifier):
    with pytest.raises(InputError, match=r"line 1: there is no column 'text'.* template is 'kind: \{text\}'"):
        predict(classifier, "a.jsonl", b'{"body": "fox"}\n{"body": "pear"}\n')


def test_a_table_without_rows_keeps_its_header(classifier):
    assert predict(classifier, "a.csv", b"id,text\n")[1][0].startswith("id,text,prediction,probability:")


def test_warnings_are_summed_over_all_chunks(tiny_model, small_chunks, log_text):
    outputs, lines = predict(tiny_model, "a.txt", "fox Ж\n\n".encode() * 4, max_tokens=2, temperature=1, n_best=2)
    assert log_text().count("characters") == 1 and "4 of 4 inputs have characters" in log_text()
    assert outputs[1] == ["", ""] and lines == list(map("\t".join, outputs))
    assert predict(tiny_model, "a.csv", b"input\nfox\n", max_tokens=2, beams=2, n_best=2)[1][0].endswith("prediction:2")


def test_a_large_files_encoding_is_detected_from_wherever_it_is_not_ascii(monkeypatch):
    monkeypatch.setattr(files, "SAMPLE_BYTES", 2000)
    text = "plain\n" * 1000 + "Où est la bibliothèque, s'il vous plaît ? À côté de l'école.\n" * 100
    for encoding in ("utf-8", "cp1252", "utf-16"):
        assert "".join(TextFile(Path("a.txt"), content=text.encode(encoding)).lines()) == text


@pytest.mark.parametrize("texts", [[], [""], ["", "", "", *TEXTS, ""]])
def test_json_is_one_document_however_many_chunks_there_are(classifier, small_chunks, tmp_path, texts):
    (tmp_path / "a.txt").write_bytes(sample_files(texts)["a.txt"])
    result = CliRunner().invoke(app, ["predict", str(classifier), str(tmp_path / "a.txt"), "--json"])
    outputs, probabilities = spanloom.load(classifier).predict_file(tmp_path / "a.txt")[0]
    document = {"predictions": outputs} | ({"probabilities": probabilities} if any(texts) else {})
    assert result.stdout == json.dumps(document, indent=2) + "\n"


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl"])
def test_a_pipes_rows_are_answered_before_the_next_is_sent(classifier, name):
    lines = sample_files(TEXTS)[name].splitlines(keepends=True)
    reader, writer = os.pipe()
    os.write(writer, b"".join(lines[:-9]))
    predictor = spanloom.load(classifier)
    with open_pipe(reader, Path("standard input"), None) as file:
        chunks = predictor.stream(file)
        outputs = next(chunks)[0].outputs
        for line in lines[-9:]:
            os.write(writer, line)
            outputs += next(chunks)[0].outputs
        os.close(writer)
        assert list(chunks) == []
    os.close(reader)
    assert outputs == predictor.predict(TEXTS)


@pytest.mark.parametrize("kind", ["csv", "gzip", "parquet", "utf-16", "array"])
def test_a_long_pipe_is_read_to_its_end(classifier, small_chunks, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(pipes, "SAMPLE_BYTES", 100)
    monkeypatch.setattr(pipes, "_READ_BYTES", 50)
    samples = sample_files(TEXTS)
    content = {
        "csv": samples["a.csv"],
        "gzip": gzip.compress(samples["a.csv"]),
        "parquet": samples["a.parquet"],
        "utf-16": samples["a.txt"].decode().encode("utf-16"),
        "array": json.dumps([{"text": text} for text in TEXTS], indent=1).encode(),
    }[kind]
    pipe = tmp_path / ("pipe.json" if kind == "array" else "pipe")
    os.mkfifo(pipe)
    writer = threading.Thread(target=pipe.write_bytes, args=[content])
    writer.start()
    predictor = spanloom.load(classifier)
    assert predictor.predict_file(pipe)[0].outputs == predictor.predict(TEXTS)
    writer.join()


@pytest.mark.long
@pytest.mark.parametrize("name", sample_files(TEXTS))
def test_memory_does_not_grow_with_the_file(classifier, tmp_path, monkeypatch, name):
    monkeypatch.setattr(file_job, "ENCODER_CHUNK", ChunkLimits(rows=256, characters=10**6))
    for module in ("readers.files", "inference.file_input"):
        monkeypatch.setattr(f"spanloom.{module}.SAMPLE_BYTES", 4096)
    predictor = spanloom.load(classifier)
    peaks = []
    for rows in (10, 2100, 6300):  # The first loads the model.
        (tmp_path / name).write_bytes(sample_files(["fox" + " " * 400] * rows)[name])
        tracemalloc.start()
        assert sum(len(predictions.outputs) for predictions, _ in predictor.stream(tmp_path / name)) == rows
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 4200 * 100, peaks  # a quarter of what the added texts take


@pytest.mark.slow
def test_the_command_answers_each_line_of_standard_input_at_once(classifier):
    command = [sys.executable, "-m", "spanloom", "predict", str(classifier), "--precision", "fp32"]
    outputs = []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        for text in [*TEXTS, ""]:
            print(text, file=process.stdin, flush=True)
            outputs.append(process.stdout.readline().removesuffix("\n"))
    assert process.returncode == 0 and outputs == spanloom.load(classifier).predict([*TEXTS, ""])


@pytest.mark.parametrize("is_packed", [False, True] if kernels_available() else [False])
def test_bf16_is_close_to_fp32_and_not_the_same(classifier, tiny_model, is_packed, monkeypatch):
    monkeypatch.setattr("spanloom.inference.precisions.should_pack_in_bf16", lambda: is_packed)
    for model, labels in ((classifier, None), (tiny_model, ["fox", "pear"])):
        exact, rounded = (spanloom.load(model, precision=name) for name in ("fp32", "bf16"))
        expected = exact.probabilities("old fox", labels=labels)
        assert expected != rounded.probabilities("old fox", labels=labels) == pytest.approx(expected, abs=0.05)
    assert len(rounded.predict(TEXTS, max_tokens=3, beams=2)) == 10
    with pytest.raises(InputError, match="--precision can be one of fp32, bf16, int8"):
        spanloom.load(classifier, precision="fp16")
