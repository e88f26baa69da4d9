"""Tables of every format, saved in the ways that people save them, give the same rows or a clear error."""

import csv
import datetime
import gzip
import io
import json
import random

import openpyxl
import pyarrow.parquet
import pytest

from spanloom.errors import InputError
from spanloom.readers.corpus_files import find_corpus_files
from spanloom.readers.documents import Documents, ReadOptions
from spanloom.readers.files import TextFile, find_files
from spanloom.readers.grid import grid_rows
from spanloom.readers.rows import ColumnSpec, Table, TableFormat
from spanloom.readers.tables import READERS, Reader, append_columns, is_table, read_table
from spanloom.readers.xlsx import split_sheet

WANTED = ColumnSpec(["text", "gold label"])
ROWS = [("café, crème", "null"), ('say "hi"\nagain', "N/A"), ("x; y", "007"), ("z", "1.50")]


def to_csv(rows=ROWS, header=("text", "gold label"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def open_table(tmp_path, content, name="rows.csv", wanted=WANTED, **format):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(TextFile(tmp_path / name, format.get("encoding")), wanted, TableFormat(**format))


def read_fields(*args, **kwargs):
    return [tuple(row.fields.values()) for row in open_table(*args, **kwargs).rows]


VARIANTS = {
    "plain": to_csv(),
    "BOM and CRLF": to_csv().replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": to_csv().replace("\n", "\r"),
    "UTF-16": to_csv().encode("utf-16"),
    "UTF-16 without a BOM": to_csv().encode("utf-16-be"),
    "UTF-32": to_csv().encode("utf-32"),
    "Windows-1252": to_csv().encode("cp1252"),
    "decomposed accents": to_csv().replace("é", "e\u0301"),
    "semicolons": to_csv(delimiter=";"),
    "Excel's sep line": "sep=;\n" + to_csv(delimiter=";"),
    "tabs": to_csv(delimiter="\t"),
    "pipes": to_csv(delimiter="|"),
    "all quoted": to_csv(quoting=csv.QUOTE_ALL),
    "header case and spaces": to_csv(header=(" Text ", "GOLD_Label")),
    "title": "Tickets, by queue\nExported on Monday,\n\n" + to_csv(),
    "empty rows": to_csv([ROWS[0], (), ("", ""), *ROWS[1:], (" ", "")]) + "\n\n\x1a",
    "empty columns": to_csv([(*row, "", "") for row in ROWS], ("text", "gold label", "", "")),
    "index column": to_csv([(index, *row) for index, row in enumerate(ROWS)], ("", "text", "gold label")),
    "padded cells": to_csv([(f" {a}\xa0", f"{b} ") for a, b in ROWS]),
    "joined files": (to_csv(ROWS[:2]).encode("utf-8-sig") + to_csv(ROWS[2:]).encode("utf-8-sig")),
    "no last line end": to_csv().rstrip(),
    "no-break spaces": to_csv().replace("x; y", "x;\xa0y"),
    "gzip": gzip.compress(to_csv().encode()),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_table_as_people_save_it_gives_the_clean_rows(tmp_path, variant):
    assert read_fields(tmp_path, VARIANTS[variant]) == ROWS


def test_a_stray_quote_in_a_tsv_joins_no_rows(tmp_path):
    rows = [("a", "1"), ('"b', "2"), ("c", "3"), ('d"', "4"), ('"e"', "5")]
    assert read_fields(tmp_path, "text\tgold label\n" + "".join(f"{a}\t{b}\n" for a, b in rows), "rows.tsv") == rows


def test_quotes_in_a_tsv_are_text_unless_the_file_proves_otherwise(tmp_path):
    assert read_fields(tmp_path, 'text\tgold label\n"e"\t5\n', "rows.tsv") == [('"e"', "5")]
    assert read_fields(tmp_path, 'text\tgold label\n"e"\t5\n', "rows.tsv", quoting="csv") == [("e", "5")]
    assert read_fields(tmp_path, 'text\tgold label\n"a ""b"""\t5\n', "rows.tsv") == [('a "b"', "5")]
    assert read_fields(tmp_path, 'text,gold label\n"a,5\n', quoting="none") == [('"a', "5")]


def test_a_file_without_a_header_takes_its_columns_from_the_recipe(tmp_path):
    assert read_fields(tmp_path, "1\ta\n0\tb\n", "rows.tsv", columns=["gold label", "text"]) == [("a", "1"), ("b", "0")]


def test_json_lines_keep_numbers_as_they_are_spelt(tmp_path):
    content = '\ufeff{"Text": "a\u2028b", "gold label": 1.50}\r\n\n{"text": null, "gold label": true, "more": [1]}'
    assert read_fields(tmp_path, content, "rows.jsonl") == [("a\u2028b", "1.50"), ("", "true")]
    assert read_fields(tmp_path, '{"a": {"b": ["x", "y"]}}', "rows", ColumnSpec(["a.b.1"])) == [("y",)]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_gives_the_same_rows_each_on_one_line(tmp_path, indent):
    content = json.dumps([{"text": text, "gold label": label} for text, label in ROWS], indent=indent)
    rows = list(open_table(tmp_path, f"\n{content}\n", "rows.json").rows)
    assert [tuple(row.fields.values()) for row in rows] == ROWS
    assert [row.line for row in rows] == ([3, 7, 11, 15] if indent else [2] * 4)
    assert [json.loads(row.original) for row in rows] == json.loads(content) and "\n" not in rows[1].original
    assert read_fields(tmp_path, " [ ] ", "rows.json") == []


@pytest.mark.parametrize("indent", [None, 2])
def test_rows_may_be_wrapped_in_an_object_or_have_the_squad_layout(tmp_path, indent):
    rows = [{"text": text, "gold label": label} for text, label in ROWS]
    assert read_fields(tmp_path, json.dumps({"version": 1, "rows": rows}, indent=indent), "a.json") == ROWS
    assert read_fields(tmp_path, json.dumps(rows[0], indent=indent), "a.json") == ROWS[:1]
    assert read_fields(tmp_path, "\n".join(map(json.dumps, rows)), "a.json") == ROWS
    questions = [{"question": "q", "answers": [{"text": "a"}, {"text": "b"}]}, {"question": "r", "answers": []}]
    content = json.dumps({"data": [{"title": "t", "paragraphs": [{"context": "c", "qas": questions}]}]}, indent=indent)
    assert read_fields(tmp_path, content, "a.json", ColumnSpec(["context", "question", "answers.text.0"])) == [
        ("c", "q", "a"),
        ("c", "r", ""),
    ]


def test_parquet_is_recognized_by_its_content_and_nested_values_can_be_named(tmp_path):
    columns = {"text": ["a\nb", None], "gold label": [0, -1], "more": [{"x": [1.5]}, {"x": [float("nan")]}]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "source")
    wanted = ColumnSpec(["text", "gold label", "more.x.0"])
    assert read_fields(tmp_path, (tmp_path / "source").read_bytes(), "a.pq", wanted) == [
        ("a\nb", "0", "1.5"),
        ("", "-1", ""),
    ]


def to_xlsx(**sheets):
    book = openpyxl.Workbook()
    content = io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell in sheet["C"]:
            cell.number_format = {7: "000", 1.5: "0.00"}.get(cell.value, cell.number_format)
    book.save(content)
    return content.getvalue()


def test_a_workbook_is_read_as_displayed_from_the_sheet_with_the_wanted_columns(tmp_path):
    rows = [(None, text, {"007": 7, "1.50": 1.5}.get(label, label)) for text, label in ROWS]
    more = [(None, 0.1 + 0.2, True), (None, datetime.datetime(2020, 2, 1)), (None, 3.0, 12)]
    data = [["Tickets"], [], [None, "Text", "Gold label"], *rows[:2], [], *rows[2:], *more]
    content = to_xlsx(Notes=[["About", "this file"]], Data=data)
    assert read_fields(tmp_path, content, "a.xlsx") == [*ROWS, ("0.3", "TRUE"), ("2020-02-01", ""), ("3", "12")]
    assert [row.line for row in open_table(tmp_path, content, "a.xlsx").rows][:3] == [4, 5, 7]


def test_a_workbook_with_several_fitting_sheets_needs_one_named(tmp_path):
    content = to_xlsx(A=[["text", "gold label"], ["a", "x"]], B=[["text", "gold label"], ["b", "y"]])
    with pytest.raises(InputError, match="the sheets A, B all fit"):
        read_fields(tmp_path, content, "a.xlsx")
    with pytest.raises(InputError, match="no sheet 'C'"):
        read_fields(tmp_path, content, "a.xlsx", sheet="C")
    assert read_fields(tmp_path, content, "a.xlsx", sheet="B") == [("b", "y")]


def test_rows_know_their_first_line(tmp_path):
    assert [row.line for row in open_table(tmp_path, "Title\n\n" + to_csv()).rows] == [4, 5, 7, 8]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,gold labl\na,b\n", "line 1: there is no column 'gold label'. Did you mean 'gold labl'"),
        ("a.csv", "one,two\na,b\n", "no column 'text'. Choose from: one, two"),
        ("a.csv", "text,gold label,text\na,b,c\n", "2 columns are named 'text'"),
        ("a.csv", "text,gold label\na,b\nc,d,e\n", "line 3: it has 3 fields, and the header has 2"),
        ("a.tsv", "text\tgold label\na\tb\nc\n", "line 3: it has 1 fields"),
        ("a.csv", 'text,gold label\n"a,b\nc,d\n', "line 2: a quoted cell does not close"),
        ("a.csv", "\n\n", "is empty"),
        ("a.csv", b"PK\x03\x04....", "is not an .xlsx workbook"),
        ("a.csv", "<!DOCTYPE html><html>", "is a web page"),
        ("a.csv.gz", gzip.compress(to_csv().encode())[:-12], "can't be read"),
        ("a.csv", "text,gold label\n" + "a" * (2**24 + 1), "line 2: it is longer than the limit"),
        ("a.jsonl", '{"text": "a", "gold label": "b"}\n{"text": "a",\n', "line 2: it is not valid JSON"),
        ("a.jsonl", '{"text": "a"}', "line 1: there is no column 'gold label'"),
        ("a.jsonl", '{"text": ["a"], "gold label": 1}', "'text' is a list"),
        ("a.jsonl", '{"text": "\\ud83d", "gold label": 1}', "half of a"),
        ("a.jsonl", '{"text": ' + "[" * 10**5, "nested deeper"),
        ("a.jsonl", '"text"', "must be an object"),
        ("a.json", '[\n{"text": "a", "gold label": 1},\n{"text": "a"}]', "line 3: there is no column"),
        ("a.json", '[\n{"text": "a", "gold label": 1},\n{"text" 1}]', "line 3: it is not valid JSON"),
        ("a.json", '{"text": {"0": "a"}, "gold label": {"0": 1}}', 'orient="records"'),
        ("a.json", '{"train": [{"text": "a"}], "test": [{"text": "a"}]}', "several lists of rows: train, test"),
        ("a.json", '{"data": [{"text": "a", "gold label": 1}, {"text": "a"}]}', "row 2: there is no column"),
        ("a.parquet", b"PAR1\x15....", "not a Parquet file"),
        ("a.xls", b"\xd0\xcf\x11\xe0....", "an old Office file"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else None,
)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read_fields(tmp_path, content, name)


def test_another_code_page_is_read_when_it_is_named(tmp_path):
    assert read_fields(tmp_path, "text,gold label\nمرحبا,b\n".encode("cp1256"), encoding="cp1256") == [("مرحبا", "b")]


@pytest.mark.parametrize("delimiter", ",;")
def test_whatever_csv_writes_is_read_back(tmp_path, delimiter):
    rng = random.Random(0)
    characters = ',;"\n\t| éب'
    rows = [tuple(f"a{''.join(rng.choices(characters, k=4))}z" for _ in "12") for _ in range(300)]
    assert read_fields(tmp_path, to_csv(rows, delimiter=delimiter)) == rows


def test_corrupted_files_give_rows_or_a_clear_error(tmp_path):
    rng = random.Random(0)
    outcomes = set()
    for _ in range(400):
        name = rng.choice(["a.csv", "a.tsv", "a.jsonl"])
        content = bytearray(b'{"text": "a", "gold label": 1}\n' if "json" in name else VARIANTS["plain"].encode())
        for _ in range(3):
            content[rng.randrange(len(content))] = rng.choice(b'\0\t\n\r",;{}[\\\xff\xc3a')
        try:
            outcomes.add(type(read_fields(tmp_path, bytes(content), name)))
        except InputError as error:
            assert name in str(error)
            outcomes.add(InputError)
    assert outcomes == {list, InputError}


def test_added_columns_keep_the_original_cells_and_escape_formulas(tmp_path):
    source = open_table(tmp_path, to_csv(delimiter=";"))
    lines = append_columns(source, list(source.rows), ["prediction"], [["=1+1"], ["-3.5"], ["a;b"], ["@x"]])
    rows = list(csv.reader(io.StringIO("\n".join(lines)), delimiter=";"))
    assert [tuple(row[:2]) for row in rows[1:]] == ROWS
    assert [row[2] for row in rows] == ["prediction", "'=1+1", "-3.5", "a;b", "'@x"]

    source = open_table(tmp_path, '{"text": "a", "gold label": 1.50}\n', "rows.jsonl")
    (line,) = append_columns(source, list(source.rows), ["prediction"], [["=é"]])
    assert "1.50" in line and json.loads(line) == {"text": "a", "gold label": 1.5, "prediction": "=é"}


def test_globs_match_in_order_and_a_missing_file_suggests_a_similar_name(tmp_path):
    folder = tmp_path / "data [v2]"
    folder.mkdir()
    for name in ("train-2.csv", "train-1.csv", "dev.csv"):
        (folder / name).touch()
    assert [path.name for path in find_files(str(folder / "train-*.csv"))] == ["train-1.csv", "train-2.csv"]
    with pytest.raises(InputError, match=r"Did you mean 'dev\.csv'"):
        find_files(str(folder / "dev.tsv"))


def test_two_stray_quotes_never_join_rows_even_when_a_row_is_ragged(tmp_path):
    content = 'text\tgold label\n"a\t1\nb\t2{}\n15"\t3\n'
    assert read_fields(tmp_path, content.format("\t"), "a.tsv") == [('"a', "1"), ("b", "2"), ('15"', "3")]
    with pytest.raises(InputError, match="line 4: it has 1 fields"):
        read_fields(tmp_path, content.format("\nshort"), "a.tsv")


def test_quotes_that_excel_puts_around_commas_are_removed(tmp_path):
    assert read_fields(tmp_path, 'text\tgold label\na\t"Yes, if"\nb\tNo\n', "a.txt") == [("a", "Yes, if"), ("b", "No")]
    assert read_fields(tmp_path, 'text\tgold label\na, b\t"Yes, if"\n', "a.txt") == [("a, b", '"Yes, if"')]


def test_a_merged_cell_fills_its_rows_and_a_float32_keeps_its_digits(tmp_path):
    book = openpyxl.Workbook()
    for row in (["text", "gold label"], ["a", "x"], ["b"], ["c"], ["d"]):
        book.active.append(row)
    book.active.merge_cells("B2:B4")
    book.save(tmp_path / "source")
    assert read_fields(tmp_path, (tmp_path / "source").read_bytes(), "a.xlsx") == [
        ("a", "x"),
        ("b", "x"),
        ("c", "x"),
        ("d", ""),
    ]
    pyarrow.parquet.write_table(
        pyarrow.table({"text": ["a"], "gold label": pyarrow.array([3.8], "float32")}), tmp_path / "source"
    )
    assert read_fields(tmp_path, (tmp_path / "source").read_bytes(), "a.parquet") == [("a", "3.8")]


@pytest.mark.parametrize("title", ["", "Reviews, March 2024\n", "Reviews, March, 2024\n\n", "Reviews,,\n"])
@pytest.mark.parametrize("line_end", ["\n", "\n\n"])
def test_a_title_is_skipped_even_when_no_column_is_wanted(tmp_path, title, line_end):
    content = title + ("\n" if title else line_end).join(["a,b,c", "1,2,3", "4,5,6", "7,8,9"])
    assert open_table(tmp_path, content, wanted=ColumnSpec([])).header == ["a", "b", "c"]


def test_a_sheet_is_split_off_the_name_of_a_workbook_only():
    format = TableFormat(columns=["text"])
    assert split_sheet("a#1.XLSX#Q #2", format) == ("a#1.XLSX", TableFormat(columns=["text"], sheet="Q #2"))
    assert split_sheet("a.csv#1", format) == ("a.csv#1", format)


def read_toy(file, wanted, format):
    """Read a made-up format: a first line of `TOY`, and then cells with ` ~ ` between them."""
    grid = ((number, line.strip().split(" ~ ")) for number, line in enumerate(file.lines(), 1) if number > 1)
    header_line, header = next(grid)
    return Table(grid_rows(file.path, header_line, header, grid, wanted, "Count the tildes."), header)


@pytest.mark.parametrize(("name", "first_line"), [("a.toy", ""), ("a.txt", "TOY")], ids=["by suffix", "by magic"])
def test_a_new_format_needs_only_a_reader_and_a_row(tmp_path, monkeypatch, name, first_line):
    path = tmp_path / name
    path.write_text(f"{first_line}\ntext ~ gold label\nold fox ~ a\nbig pear ~ b\n")
    assert not is_table(TextFile(path))
    monkeypatch.setitem(READERS, "toy", Reader(read_toy, (".toy",), magic=(b"TOY\n",)))
    assert is_table(TextFile(path))

    table = read_table(TextFile(path), ColumnSpec(["text"], words=["text"]), TableFormat())
    lines = append_columns(table, table.rows, ["prediction"], [["x"], ["y"]])
    assert list(lines) == ["text,gold label,prediction", "old fox,a,x", "big pear,b,y"]

    (part,) = find_corpus_files([str(path)])
    assert ReadOptions().split_file(part, 32) == [part]
    assert list(Documents(part, ReadOptions(), str)) == ["old fox", "big pear"]
