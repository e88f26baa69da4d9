"""Four studies of pre-training on Arabic, at a size for two cores.

    SPANLOOM_DATA=DIR python -m benchmarks.arabic --out DIR [--only STUDY…]

`small` runs `pretrain-small-encoder` on news, and fine-tunes it for parts of speech beside fresh weights. `t5`
does so with `pretrain-tiny`. `fractions` runs `fractions-small`, and `continued` runs `continue-pretraining` on tweets.
Run the same command again to resume.
"""

import argparse
import csv
from pathlib import Path
from typing import Any

import spanloom
from benchmarks.pretraining import compare_with_fresh_weights, print_plateau
from benchmarks.tables import read_rows
from spanloom.reports.tables import to_markdown
from spanloom.tasks.benchmarks.fetching import data_folder

TREEBANK = data_folder() / "ud_arabic/ar_pud-ud-test.conllu"
TWEETS = {split: data_folder() / f"arsarcasm/ArSarcasm_{split}.csv" for split in ("train", "test")}
TWEET_COLUMNS = {"input": "{tweet}", "target": "{sentiment}"}
RELEASED_MODEL = "distilbert/distilbert-base-multilingual-cased"


def news_corpus(out: Path, kind: str = "wordpiece") -> Path:
    files = data_folder() / "saudinewsnet/*.json"
    options: dict[str, Any] = {"field": "content", "normalizer": "arabic"}
    if not (out / "vocabulary").exists():
        spanloom.train_tokenizer(files, kind=kind, size=4000, out=out / "vocabulary", **options)
    spanloom.build_corpus(files, tokenizer=out / "vocabulary", out=out / "corpus", **options)
    return out / "corpus"


def small(out: Path) -> None:
    corpus = news_corpus(out)
    print_plateau(spanloom.run("pretrain-small-encoder", {"tasks.text.corpus": corpus}, out=out / "small"))
    task = {"train": TREEBANK, "take": 100, "test": 0.3, "input": "{words}", "target": "{upos}"}
    recipe = {"tasks": {"pos": task | {"validation": 0.1}}, "train": {"epochs": 10, "batch_size": 8}}
    compare_with_fresh_weights(out / "small", corpus, recipe, [1e-3, 3e-3], out / "pos")


def words_in_context() -> list[dict[str, Any]]:
    """Return a row for each word of the treebank, with its neighbours and its part of speech."""
    rows = []
    for number, sentence in enumerate(TREEBANK.read_text(encoding="utf-8").strip().split("\n\n")):
        tokens = [line.split("\t") for line in sentence.splitlines() if line.partition("\t")[0].isdecimal()]
        for index, (_, word, _, tag, *_) in enumerate(tokens):
            context = " ".join(token[1] for token in tokens[max(0, index - 1) : index + 2])
            rows.append({"sentence": number, "word": word, "context": context, "tag": tag.lower()})
    return rows


def t5(out: Path) -> None:
    """The T5 writes one word's tag at a time. It trains on the words of about 100 sentences."""
    out = out / "t5"
    corpus = news_corpus(out, "unigram")
    print_plateau(spanloom.run("pretrain-tiny", {"tasks.text.corpus": corpus, "train.steps": 1200}, out=out / "tiny"))
    task = {"train": words_in_context(), "group_by": "sentence", "take": 2000, "validation": 0.02, "test": 0.1}
    task |= {"input": "{word} : {context}", "target": "{tag}"}
    recipe = {"tasks": {"pos": task}, "train": {"steps": 200, "batch_size": 16}}
    compare_with_fresh_weights(out / "tiny", corpus, recipe, [1e-3, 3e-3, 1e-2], out / "pos")


def test_sets_by_source(out: Path) -> dict[str, Path]:
    """Divide ArSarcasm's test set into the two collections that its tweets come from."""
    rows = read_rows(TWEETS["test"])
    files = {source: out / f"{source}.csv" for source in sorted({row["source"] for row in rows})}
    for source, path in files.items():
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(row for row in rows if row["source"] == source)
    return files


def fractions(out: Path) -> None:
    overrides = {"tasks.text.corpus": news_corpus(out), "tasks.pos.train": TREEBANK}
    sentiment = {"train": TWEETS["train"], "test_sets": test_sets_by_source(out)} | TWEET_COLUMNS
    overrides |= {f"tasks.sentiment.{key}": value for key, value in sentiment.items()}
    print(to_markdown(spanloom.run("fractions-small", overrides, out=out / "fractions")["comparison"]))


def continued(out: Path) -> None:
    """The corpus is the text of all training tweets, and 400 of them have their labels."""
    spanloom.build_corpus(TWEETS["train"], tokenizer=RELEASED_MODEL, field="tweet", out=out / "tweets")
    overrides = {"tasks.text.corpus": out / "tweets", "vars.steps": 130, "evaluate.test_limit": 1000}
    overrides |= {f"tasks.labelled.{key}": value for key, value in (TWEETS | TWEET_COLUMNS | {"take": 400}).items()}
    spanloom.run("continue-pretraining", overrides, out=out / "continued")
    print(to_markdown(spanloom.compare(out / "continued", baseline="direct", metrics="all")))


STUDIES = {study.__name__: study for study in (small, t5, fractions, continued)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=STUDIES, default=list(STUDIES))
    options = parser.parse_args()
    for name in options.only:
        STUDIES[name](options.out.absolute())


if __name__ == "__main__":
    main()
