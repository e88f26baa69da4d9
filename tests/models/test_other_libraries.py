"""Exports give the same outputs in the last release of transformers 4, and in CTranslate2."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import spanloom
from tests.conftest import require_program

pytestmark = pytest.mark.slow
TEXTS = ["translate English to German: The house is wonderful.", "summarize: It rained all day, so we stayed at home."]
READER_SCRIPT = """
import json, sys
import ctranslate2, transformers

t5, bert, converted, *texts = sys.argv[1:]
assert transformers.__version__.startswith("4."), transformers.__version__
tokenizer = transformers.AutoTokenizer.from_pretrained(t5)
model = transformers.AutoModelForSeq2SeqLM.from_pretrained(t5)
outputs = model.generate(**tokenizer(texts, padding=True, return_tensors="pt"), max_new_tokens=40)

translator = ctranslate2.Translator(ctranslate2.converters.TransformersConverter(t5).convert(converted))
pieces = [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer(texts).input_ids]
results = translator.translate_batch(pieces, beam_size=1, max_decoding_length=40)
translated = [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]

probabilities = transformers.pipeline("text-classification", bert, top_k=None)([f"kind: {text}" for text in texts])
answers = [tokenizer.batch_decode(ids, skip_special_tokens=True) for ids in (outputs, translated)]
print(json.dumps([*answers, [{item["label"]: item["score"] for item in row} for row in probabilities]]))
"""


@pytest.mark.long
def test_other_libraries_reproduce_the_outputs_of_an_export(released, tiny_bert, recipe, tmp_path):
    (packages,) = Path(require_program("ct2-transformers-converter")).parents[1].glob("lib/*/site-packages")
    spanloom.run(recipe, [f"model={tiny_bert}"], out=tmp_path / "run")
    t5 = spanloom.export(released, out=tmp_path / "t5")
    bert = spanloom.export(tmp_path / "run", out=tmp_path / "bert")
    process = subprocess.run(
        [sys.executable, "-c", READER_SCRIPT, t5, bert, tmp_path / "converted", *TEXTS],
        env=os.environ | {"PYTHONPATH": str(packages)},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    generated, translated, probabilities = json.loads(process.stdout.splitlines()[-1])
    assert generated == translated == spanloom.load(t5).predict(TEXTS, max_tokens=40)
    assert probabilities == [pytest.approx(row, abs=1e-5) for row in spanloom.load(bert).probabilities(TEXTS)]
