"""Text is decoded in the encoding that the user names, or else in the one that is detected."""

import gzip
from pathlib import Path

import pytest

from spanloom.errors import InputError
from spanloom.readers.corpus_files import CorpusFile, find_corpus_files
from spanloom.readers.documents import Documents, ReadOptions
from spanloom.readers.files import TextFile

FRENCH = "Le café était fermé, alors nous avons mangé une crème brûlée près de la forêt."
SAMPLES = [
    ("cp1250", "Příliš žluťoučký kůň úpěl ďábelské ódy, a děti se ještě učily číst."),
    ("cp1250", "Zażółć gęślą jaźń. Proszę o szybką odpowiedź, bo przesyłka się spóźnia."),
    ("cp1251", "Посылка пришла вовремя, но коробка была повреждена."),
    ("cp1252", FRENCH),
    ("cp1252", "It’s “fine”, log_text Mr Müller."),
    ("cp1256", "مرحبا"),
    ("shift_jis", "荷物は時間通りに届きましたが、箱が壊れていました。"),
    ("utf-16", FRENCH),
    ("utf-16-le", "مرحبا"),
    ("utf-16-be", FRENCH),
    ("utf-32", FRENCH),
]
UTF8_TEXTS = {
    "empty": "",
    "one letter": "a",
    "one accent": "é",
    "emoji": "😀",
    "one accent far down": "a,b\n" * 600_000 + "é",
    "control characters": "é\x01\x1b[0m\x0c\x1a",
    "a null": "text,label\n" + "a,b\n" * 20 + "a\0b,c\n",
    "a wrong declaration": '<meta charset="iso-8859-1"> é',
    **{f"begins with {start}": f"{start},label\na,b\n" for start in ("BMI", "MZ", "ID3", "BZh", "PAR1")},
}


def decode(content, encoding=None):
    return "".join(TextFile(Path("a.csv"), encoding, content).lines())


@pytest.mark.parametrize(("encoding", "sentence"), SAMPLES)
def test_another_encoding_is_detected_and_logged(encoding, sentence, log_text):
    text = f'text,label\n"{sentence}",b\n'
    assert decode(text.encode(encoding)) == text
    assert log_text().count("a.csv is read as") == 1
    assert decode(gzip.compress(text.encode(encoding))) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("name", UTF8_TEXTS)
def test_utf8_is_read_without_a_warning(name, encoding, log_text):
    assert decode(UTF8_TEXTS[name].encode(encoding)) == UTF8_TEXTS[name]
    assert log_text() == ""


def test_utf8_with_an_invalid_byte_is_logged_if_detected_and_refused_if_named(log_text):
    content = "text,label\né,b\n".encode() + b"\xe9,c\n"
    decode(content)
    assert "not UTF-8. If that is wrong, name its encoding" in log_text()
    with pytest.raises(InputError, match="is not valid utf-8"):
        decode(content, "utf-8")


def test_ascii_with_many_control_characters_is_still_text():
    assert decode(b"a\x01\x02\x03b") == "a\x01\x02\x03b"


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
@pytest.mark.parametrize("letter", ["a", "é"])
def test_a_corpus_is_utf8_if_its_sample_is_ascii_or_ends_inside_a_character(tmp_path, name, letter):
    (tmp_path / name).write_text("text\n" + letter * CorpusFile.sample_size + "\né\n", encoding="utf-8")
    (part,) = find_corpus_files([str(tmp_path / name)])
    assert list(Documents(part, ReadOptions(), str))[-1] == "é"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_the_encoding_of_a_corpus_is_detected_from_a_sample(tmp_path, encoding):
    (tmp_path / "a.txt").write_text(f"{FRENCH}\n" * 15_000, encoding=encoding)
    (part,) = find_corpus_files([str(tmp_path / "a.txt")])
    assert set(Documents(part, ReadOptions(), str)) == {FRENCH}


def test_all_parts_of_a_corpus_file_take_the_encoding_of_its_start(tmp_path):
    (tmp_path / "a.txt").write_bytes("le café\n".encode() * 200_000 + b"\xff\n")
    options = ReadOptions(skip_broken=True)
    (file,) = find_corpus_files([str(tmp_path / "a.txt")])
    last_part = options.split_file(file, 2**16)[-1]
    documents = Documents(last_part, options, str)
    assert last_part.start > 0 and set(documents) == {"le café"}
    assert "line 200001: it is not valid Unicode" in documents.first_skipped
