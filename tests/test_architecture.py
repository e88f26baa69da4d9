"""The rules of docs/architecture.md that import-linter can't express."""

import ast
import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import spanloom
from spanloom.inference.predictor import Predictor
from spanloom.models.architectures import ARCHITECTURES
from tests.helpers import sentences, write_csv

SOURCE = Path(spanloom.__file__).parent
FAMILY_FOLDERS = {family.builder.split(".")[2] for family in ARCHITECTURES.values()}
FAMILY_WORDS = {re.findall(r"[a-z\d]+", family.name.lower())[0] for family in ARCHITECTURES.values()}

# Where a family's name is part of the name of something else, which users already type or another tool defines.
OTHER_NAMES = {
    "training/settings.py": ["bert_adam", "bert"],  # the optimizer and the schedule of Google's BERT code
    "training/optimizers.py": ["bert_adam"],
    "training/schedules.py": ["bert"],
    # The steps of a tokenizer.json.
    "tokenization/pipelines.py": ["BertNormalizer", "BertPreTokenizer", "BertProcessing", "RobertaProcessing"],
    "tokenization/vocabulary_files.py": ["BertPreTokenizer", "RobertaProcessing"],
    # The tokenizer classes of `transformers`.
    "tokenization/byte_vocabularies.py": [
        "ByT5Tokenizer",
        "RobertaTokenizer",
        "RobertaTokenizerFast",
    ],
    "tokenization/tokenizer_config.py": [
        "Bert",
        "DistilBert",
        "MobileBert",
        "SqueezeBert",
        "ConvBert",
        "BertJapanese",
        "Electra",
        *("Albert", "albert", "DebertaV2", "deberta-v2", "MPNet", "mpnet"),  # with the model types that imply them
        "T5",
        "MT5",
    ],
}
IMPORTERS = ("compat/", "cli/importers.py")  # They translate the flags of Google's BERT script and of Cerebras's T5.


def source_outside_models():
    for path in sorted(SOURCE.rglob("*.py")):
        name = path.relative_to(SOURCE).as_posix()
        if not name.startswith("models/"):
            yield name, ast.parse(path.read_text())


def names_and_strings(tree):
    """Each identifier and string literal. Docstrings may cite where an idea comes from, and are left out."""
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if node not in docstrings:
            yield from (value for _, value in ast.iter_fields(node) if isinstance(value, str))


def names_a_family(text):
    words = re.findall(r"[a-z\d]+", re.sub(r"(?<=[a-z\d])(?=[A-Z][a-z])", " ", text).lower())
    return not FAMILY_WORDS.isdisjoint(words)


def test_the_search_finds_a_family_in_any_spelling():
    code = 'isinstance(config, DistilBertConfig) or tokenizer.is_t5 or kind == "xlm-roberta" or T5Decoder or t5x'
    found = set(filter(names_a_family, names_and_strings(ast.parse(code))))
    assert found == {"DistilBertConfig", "is_t5", "xlm-roberta", "T5Decoder"}


def test_no_code_outside_models_names_a_family():
    found = [
        (file, text)
        for file, tree in source_outside_models()
        for text in names_and_strings(tree)
        if names_a_family(text) and text not in OTHER_NAMES.get(file, ()) and not file.startswith(IMPORTERS)
    ]
    assert not found


def test_no_code_outside_models_imports_a_family_folder():
    folders = tuple(f"spanloom.models.{folder}." for folder in FAMILY_FOLDERS)
    for file, tree in source_outside_models():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                assert not any(f"{package}{alias.name}.".startswith(folders) for alias in node.names), file


def test_public_functions_document_every_argument():
    functions = [getattr(spanloom, name) for name in spanloom.__all__]
    functions += [method for name, method in vars(Predictor).items() if not name.startswith("_")]
    for function in filter(inspect.isfunction, functions):
        documented = re.findall(r"^    (\w+): ", inspect.getdoc(function), re.MULTILINE)
        assert {*inspect.signature(function).parameters} - {"self"} <= {*documented}, function.__name__


OUTPUT_TYPE = """
from spanloom.tasks.outputs.base import Prediction
from spanloom.tasks.outputs.number import Number

class Count(Number):
    default_metrics = ("mae",)
    fixed_outputs = ("count",)

    def decode(self, logits, encoding, decoding):
        return Prediction(str(round(2 ** logits.item())))
"""
HEAD = """
from spanloom.models.heads.base import ClassifierHead

class CountHead(ClassifierHead):
    hf_class = "ForCounting"
    hf_module = "count_output"

    def loss(self, features, targets, options):
        return ((self(features) - targets.labels.log2())[:, 0] ** 2 * targets.weights).sum()
"""
SCRIPT = """
import sys, spanloom
task = {"train": "rows.csv", "validation": 0.2, "input": "{text}", "target": "{words}", "predicts": "count"}
train = {"steps": 80, "batch_size": 16, "learning_rate": 3e-3}
for index, model in enumerate(sys.argv[1:]):
    results = spanloom.run({"model": model, "tasks": {"counts": task}, "train": train}, out=f"run{index}")
    score = results["scores"][0]
    print(score["metric"], score["value"], spanloom.load(f"run{index}/model").predict("fox"))
"""


@pytest.mark.slow
def test_a_head_is_two_files_and_two_rows(tiny_bert, tiny_distilbert, tmp_path):
    source = shutil.copytree(SOURCE, tmp_path / "src/spanloom")
    for folder, code, row in (("tasks/outputs", OUTPUT_TYPE, "Count()"), ("models/heads", HEAD, "CountHead")):
        (source / folder / "count.py").write_text(code)
        table = source / folder / "table.py"
        text = table.read_text().replace(" label, labels, ", " count, label, labels, ")
        table.write_text(text.replace('    "label": ', f'    "count": count.{row},\n    "label": '))
    write_csv(tmp_path / "rows.csv", ["text", "words"], [(text, len(text.split())) for text, _ in sentences(200)])

    command = [sys.executable, "-c", SCRIPT, tiny_bert, tiny_distilbert]
    printed = subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": "src"}, text=True)
    lines = [line.split() for line in printed.splitlines()]
    assert len(lines) == 2
    for metric, error, prediction in lines:
        assert metric == "mae" and float(error) < 0.8  # Always guessing the mean would be off by 1.2.
        assert prediction in ("1", "2", "3")
