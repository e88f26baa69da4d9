"""Jobs that test_version_1.py runs with both versions of `tokenizers`. Nothing here may import transformers."""

import json
import pickle
import re
import shutil
from contextlib import chdir

import spanloom
from spanloom.tokenization.tokenizer import Tokenizer


def tokenize(folders, texts):
    results = {}
    for name, folder in folders.items():
        tokenizer = pickle.loads(pickle.dumps(Tokenizer.load(folder).with_rules(["tatweel"])))
        encoded = tokenizer.encode(texts)
        results[name] = {
            "fingerprint": tokenizer.fingerprint,
            "ids": tokenizer.plain_ids(texts),
            "decoded": tokenizer.decode([text.ids for text in encoded]),
            "normalized": [tokenizer.normalize(text) for text in texts],
            "offsets of the first": encoded[0].offsets,
        }
    return results


def prepare(text, out):
    """Train a vocabulary and build a corpus with it. Return the files' bytes."""
    spanloom.train_tokenizer(text, kind="wordpiece", size=200, normalizer="nfkc", out=out / "vocabulary")
    spanloom.build_corpus(text, tokenizer=out / "vocabulary", out=out / "corpus", workers=1)
    return [path.read_bytes() for path in (out / "vocabulary/tokenizer.json", *out.glob("corpus/shards/*/tokens.*"))]


def train_on(fixture, names, row, out):
    """Predict with stored runs, and train them further. Return their predictions and their losses."""
    shutil.copytree(fixture, out)
    results = []
    for name in names:
        results.append(spanloom.load(out / name).predict(row))
        spanloom.run(out / name, {"train.steps": 6, "model.from": str(out / "base")})
        results += [json.loads(line)["loss"] for line in (out / name / "train.jsonl").read_text().splitlines()]
    return results


def run_card(folder):
    printed = []
    with chdir(folder):
        exec(re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)[1], {"print": printed.append})
    return printed
