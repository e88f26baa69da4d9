"""Fuzz tests: whatever a parser is given, it returns a result or raises an InputError."""

import contextlib
import functools
import gzip
import io
import json
import random
import shutil
import zipfile

import openpyxl
import pytest

import spanloom
from spanloom import InputError
from spanloom.corpus.folder import Corpus
from spanloom.readers.files import TextFile
from spanloom.readers.rows import ColumnSpec, TableFormat
from spanloom.readers.tables import append_columns, read_table
from spanloom.recipe.loading import load_recipe, resolve_values, to_yaml
from spanloom.recipe.overrides import changes_in
from spanloom.storage.manifest import MANIFEST, find_damage, write_manifest
from spanloom.tasks.template import Template
from tests.helpers import parquet, write_files

LONG_NUMBER = "9" * 5000  # more digits than int() takes
NOISE_PIECES = [
    *"{}[]\"',:;.=&*!#|<>%$~-?\\ \t\r\n\0\x1a\x85\xa0\u2028\ufeffaé😀٣²01",
    "{{",
    "}}",
    "</s>",
    "null",
    LONG_NUMBER,
]
ODD_VALUES = [None, True, -1, 0, 1, 10**30, 1.5, float("nan"), "", "x", "\0", "\ud800", [], [1], [{}], {}, {"x": None}]

TASK = {"train": "rows.csv", "validation": 0.1, "input": "kind: {text}", "target": "{kind}", "labels": ["a", "b"]}
RECIPE = {"model": "./model", "tasks": {"a": TASK}, "train": {"task": "a", "steps": 5}}
RECIPES = [RECIPE, RECIPE | {"train": [RECIPE["train"], {"steps": 2}], "mixtures": {"m": {"rates": {"a": 1}}}}, {}]
KEYS = """model model.from model.preset model.d_model seed vars vars.x sweep tokenizer.add tasks tasks.a
tasks.a.input tasks.a.target tasks.a.labels tasks.a.train tasks.a.test tasks.a.metrics tasks.a.where tasks.a.corpus
tasks.a.format tasks.a.format.encoding tasks.a.format.delimiter tasks.a.references tasks.a.predicts tasks.cola
tasks.c.corpus tasks.c.fraction mixtures mixtures.m mixtures.m.rates mixtures.m.tasks train train.0 train.1 train.task
train.steps train.epochs train.optimizer train.optimizer.name train.1.optimizer.name train.1.learning_rate.peak
train.learning_rate train.0.task evaluate evaluate.task evaluate.select checkpoints.every checkpoints.archive.to
hardware.precision log.every""".split()  # noqa: SIM905
VALUES = """null 0 1 -1 1e999 nan 0.5 1/0 30m a m cola true [] {} [[1]] [null] [{}] [a,a] {a:} [{steps:},1] ${x} ${seed}
{text} bert-base t5-small adamw ~nobody/x file://[ &a[*a] "\\0" "\\ud800" "\\UFFFFFFFF" [!!binary] a:b \udce9""".split()  # noqa: SIM905

ROWS = [{"text": "a b", "kind": "x", "more": [{"n": 1}]}, {"text": 'é "c"', "kind": "y", "more": [{"n": 2}]}]
SQUAD = {"data": [{"paragraphs": [{"context": "c", "qas": [{"text": "a", "kind": "x", "answers": [{"text": "c"}]}]}]}]}
TABLES = {
    "a.csv": 'text,kind\r\n"a, b",x\r\n"c\n""d""",y\r\n',
    "a.tsv": 'text\tkind\n"a\tx\nb, c\ty\n',
    "a.txt": "A title\n\ntext;kind\na;x\nb;y\n",
    "a.jsonl": "\n".join(map(json.dumps, ROWS)),
    "array.json": json.dumps(ROWS, indent=1),
    "squad.json": json.dumps(SQUAD),
    "a.conll": "-DOCSTART- O\n\nthe O\nfox B-A\n\nsaw O\n",
    "a.conllu": "# text = a\n1-2\tab" + "\t_" * 8 + "\n1\ta\ta\tDET" + "\t_" * 6 + "\n\n",
}
WANTED = [ColumnSpec(["text", "kind"]), ColumnSpec([]), ColumnSpec(["text"], ["more.n", "more.0.n"], ["more.n"])]
WANTED += [ColumnSpec(["words"], ["tags"], words=["words", "tags"]), ColumnSpec([], [f"more.{LONG_NUMBER}"])]
FORMATS = [{}] * 6 + [{"columns": ["text", "kind"]}, {"quoting": "none"}, {"quoting": "csv"}, {"delimiter": " "}]
FORMATS += [{"encoding": "utf-16"}, {"encoding": "cp1256"}, {"conll": True}]


def noise(rng, max_length=4):
    return "".join(rng.choices(NOISE_PIECES, k=rng.randint(0, max_length)))


def mutate(rng, content):
    """Return text or bytes with a few spans replaced, and sometimes truncated."""
    for _ in range(rng.randint(1, 3)):
        index = rng.randint(0, len(content))
        new = noise(rng, 2)
        if isinstance(content, bytes):
            new = rng.choice([new.encode(), rng.randbytes(1)])
        content = content[:index] + new + content[index + rng.choice([0, 1, len(new)]) :]
    return content[: rng.randint(0, len(content))] if rng.random() < 0.1 else content


def mutate_json_value(rng, value):
    """Return a JSON value with one part dropped, renamed or replaced."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    value = value.copy()
    draw = rng.random()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if draw > 0.2:
        value[key] = mutate_json_value(rng, value[key])
    else:
        old = value.pop(key)
        if draw < 0.05 and isinstance(value, dict):
            value[noise(rng)] = old
    return value


def mutate_json(rng, content):
    if rng.random() < 0.3:
        return mutate(rng, content)
    return json.dumps(mutate_json_value(rng, json.loads(content))).encode()


@functools.cache
def workbook_parts():
    book = openpyxl.Workbook()
    content = io.BytesIO()
    for row in (["text", "kind"], ["a", 7], ["b", None]):
        book.active.append(row)
    book.active.merge_cells("B2:B3")
    book.save(content)
    with zipfile.ZipFile(content) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def random_damaged_table(rng):
    name = rng.choice([*TABLES, "a.parquet", "a.xlsx", "a.csv.gz"])
    if name == "a.xlsx":
        content = io.BytesIO()
        damaged_part = rng.choice(["xl/worksheets/sheet1.xml", "xl/workbook.xml"])
        with zipfile.ZipFile(content, "w") as archive:
            for part, data in workbook_parts().items():
                archive.writestr(part, mutate(rng, data) if part == damaged_part else data)
        return name, content.getvalue()
    if name not in TABLES:
        original = parquet(ROWS) if name == "a.parquet" else gzip.compress(TABLES["a.csv"].encode(), mtime=0)
        return name, mutate(rng, original)
    if name.endswith(".json"):
        return name, mutate_json(rng, TABLES[name].encode())
    return name, mutate(rng, TABLES[name].encode(rng.choice(["utf-8"] * 4 + ["utf-8-sig", "utf-16"])))


def overrides_load_or_are_refused(rng, folder):
    overrides = []
    for _ in range(rng.randint(1, 3)):
        key = rng.choice(KEYS)
        value = rng.choice(VALUES)
        key += rng.choice([""] * 12 + [".0", ".name", f".{LONG_NUMBER}", f".{noise(rng)}", ".a" * 2000])
        value = rng.choice([value, value, value, f"[{value}]", f"{{a: {value}}}", mutate(rng, value)])
        overrides.append(f"{key}={value}")
    if rng.random() < 0.2:
        overrides = {rng.choice(KEYS): rng.choice(ODD_VALUES)}
    with contextlib.suppress(InputError):
        load_recipe(rng.choice(RECIPES), overrides)


def quoted_overrides_arrive_as_written(rng, folder):
    texts = [noise(rng).replace(LONG_NUMBER, "9") for _ in range(3)]
    value = rng.choice([texts[0], texts, {"a": texts}])
    assert changes_in([f"vars.x={json.dumps(value)}"])[0].value == value


def templates_load_or_are_refused(rng, folder):
    source = rng.choice([mutate(rng, "q: {text} {{{kind}}}"), [noise(rng), "{text}"], []])
    with contextlib.suppress(InputError):
        load_recipe(RECIPE, {f"tasks.a.{rng.choice(['input', 'target', 'explanation'])}": source})


def templates_insert_each_value_unchanged(rng, folder):
    fields = {"a b": f"x{noise(rng)}x", "é.0": f"y{noise(rng)}y"}
    literal = f"<{noise(rng)}>"
    escaped = literal.replace("{", "{{").replace("}", "}}")
    text = Template([f"{escaped}{{a b}}", f"{escaped}{{ é.0 }}"]).render(fields)
    assert text.string == f"{literal}{fields['a b']} {literal}{fields['é.0']}"
    assert {field: text.string[start:end] for field, start, end in text.spans} == fields
    assert text.string[text.second_start :] == literal + fields["é.0"]


def tables_are_read_or_refused(rng, folder):
    name, content = random_damaged_table(rng)
    (folder / name).write_bytes(content)
    format = TableFormat(**rng.choice(FORMATS))
    with contextlib.suppress(InputError):
        table = read_table(TextFile(folder / name, format.encoding), rng.choice(WANTED), format)
        rows = list(table.rows)
        assert all(isinstance(cell, str) for row in rows for cell in row.fields.values())
        "".join(append_columns(table, rows, ["prediction"], [["p"]] * len(rows))).encode()


def a_manifest_is_intact_or_reports_damage(rng, folder):
    files = {"weights/a": b"abc", "é b": b""}
    (folder / MANIFEST).unlink(missing_ok=True)
    write_files(folder, files)
    write_manifest(folder)
    assert find_damage(folder) is None
    original = (folder / MANIFEST).read_bytes()
    (folder / MANIFEST).write_bytes(mutate_json(rng, original))
    if find_damage(folder) is None:
        listed = json.loads((folder / MANIFEST).read_bytes())["files"]
        assert all(json.loads(original)["files"][name] == entry for name, entry in listed.items())
    (folder / MANIFEST).write_bytes(original)
    content = mutate(rng, files["weights/a"])
    (folder / "weights/a").write_bytes(content)
    assert (find_damage(folder) is None) == (content == files["weights/a"])


def a_corpus_opens_or_reports_damage(rng, folder):
    path = folder / rng.choice(["plan.json", "shards/00000/shard.json", "shards/00000/shard.json", MANIFEST])
    original = path.read_bytes()
    path.write_bytes(mutate_json(rng, original))
    with contextlib.suppress(InputError):
        corpus = Corpus(folder)
        for split in ("train", "validation"):
            corpus.fingerprint(split)
            for stretch in corpus.ranges(split):
                assert 0 <= stretch.tokens.start < stretch.tokens.stop <= len(corpus.tokens(stretch.shard))
                assert 0 <= stretch.documents.start < stretch.documents.stop <= len(corpus.document_ends(stretch.shard))
        corpus.count_leaked_documents()
    path.write_bytes(original)


@pytest.mark.parametrize(
    "check",
    [
        overrides_load_or_are_refused,
        quoted_overrides_arrive_as_written,
        templates_load_or_are_refused,
        templates_insert_each_value_unchanged,
        tables_are_read_or_refused,
        a_manifest_is_intact_or_reports_damage,
    ],
)
def test_a_property_holds_for_random_inputs(check, tmp_path):
    for seed in range(150):
        check(random.Random(seed), tmp_path)


def test_a_corpus_with_damaged_metadata_opens_or_is_refused(corpus, tmp_path):
    folder = shutil.copytree(corpus, tmp_path / "corpus")
    for seed in range(300):
        a_corpus_opens_or_reports_damage(random.Random(seed), folder)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        pytest.param('seed="\\UFFFFFFFF"', "not valid YAML", id="escape"),
        pytest.param("model=[\r{}]\r,", "line 3: this is not valid YAML", id="carriage-return"),
        pytest.param('train.0.task="\\ud83d"', "half of a", id="half"),
        pytest.param("train.0.task=caf\udce9", "not UTF-8", id="byte"),
        pytest.param(f"train.{LONG_NUMBER}.steps=1", "is a list of 2", id="number"),
        pytest.param(f"vars{'.a' * 2000}=1", "16 levels", id="depth"),
    ],
)
def test_an_odd_override_is_refused_with_its_cause(override, message):
    with pytest.raises(InputError, match=message):
        load_recipe(RECIPES[1], [override])


def test_an_override_into_a_phase_that_is_not_a_section_is_refused():
    with pytest.raises(InputError, match="should be a section"):
        load_recipe(RECIPES[1], ["train.1=[{}]", "train.1.optimizer.name=adam"])


def test_a_file_name_that_is_not_utf8_survives_saving_the_recipe(tmp_path):
    recipe, document = load_recipe(RECIPE, [f"tasks.a.train={tmp_path}/caf\udce9.csv"])
    (tmp_path / "recipe.yaml").write_text(to_yaml(resolve_values(document)))
    assert load_recipe(tmp_path / "recipe.yaml")[0] == recipe


def test_an_empty_first_text_makes_no_pair():
    assert Template(["", "{a}"]).render({"a": "x"}) == Template("{a}").render({"a": "x"})


def test_a_shard_with_a_damaged_summary_is_rebuilt(corpus, tiny_model, tmp_path):
    folder = shutil.copytree(corpus, tmp_path / "corpus")
    summary = folder / "shards/00000/shard.json"
    original = summary.read_text()
    summary.write_text(original.replace('"tokens": ', '"tokens": 1'))
    with pytest.raises(InputError, match="lacks 1 of its 1 shards"):
        Corpus(folder)
    spanloom.build_corpus(corpus.parent / "text.jsonl", tokenizer=tiny_model, out=folder, workers=1)
    assert summary.read_text() == original


def test_a_folder_as_config_and_a_null_byte_in_a_home_path_do_not_crash(tmp_path):
    with pytest.raises(InputError, match="directory"):
        load_recipe({"model": {"config": str(tmp_path)}})
    assert load_recipe({"model": "~n\0x"})[0].model.source.endswith("n\0x")
