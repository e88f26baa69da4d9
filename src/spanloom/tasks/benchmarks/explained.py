"""e-SNLI and CoS-E, the two data sets whose labels come with explanations."""

from collections.abc import Iterable, Iterator, Sequence

from spanloom.errors import InputError
from spanloom.readers.files import TextFile
from spanloom.readers.rows import Row
from spanloom.tasks.benchmarks.dataset import Cells, Dataset, Download, FileLayout, HubFiles, SplitSource, TableReader

_ESNLI_SHA256 = {
    "train": {
        "esnli_train_1.csv": "7311c7bc16ad9f6a9adcd116a62ef991e1803dc0d71e253ce66b975c2aba8ee5",
        "esnli_train_2.csv": "c8827fa2ba1ef5891f077d6fafbfc2fdb6cab1271968b74257e08d3b2b3cbacc",
    },
    "validation": {"esnli_dev.csv": "d7a656d196eea18fd827d6f5486b00f5d4cf469dbf13a252cc211495a186bcb4"},
    "test": {"esnli_test.csv": "9269aa8075dbfed0fa8a5012eb2ac9c18a92be139671f05df897f69092592927"},
}
_COS_E_SHA256 = {  # For each split, of the questions and of the explanations.
    "train": (
        "58ffa3c8472410e24b8c43f423d89c8a003d8284698a6ed7874355dedd09a2fb",
        "4c0ccfd34243cf7af62b441643437769663edcb980b991487f766b97a547e9bd",
    ),
    "validation": (
        "3210497fdaae614ac085d9eb873dd7f4d49b6f965a93adadc803e1229fd8a02a",
        "a8367c94901ba249e48bcec76eaff9e7b91cec0f0e4d94879975d7d1b952bc41",
    ),
}


def _convert_esnli(cells: Cells) -> Iterable[Cells]:
    if "gold_label" in cells:
        cells = cells | {"label": cells["gold_label"], "premise": cells["Sentence1"], "hypothesis": cells["Sentence2"]}
    elif "unique_key" in cells:  # Hase et al. number the labels in a different order from the hub.
        cells = cells | {"label": {"0": "neutral", "1": "entailment", "2": "contradiction"}[cells["label"]]}
    names = (f"{stem}{number}" for stem in ("Explanation_", "explanation_", "explanation") for number in ("", 1, 2, 3))
    kept = {name: cells[name] for name in ("pairID", "unique_key", "premise", "hypothesis", "label") if name in cells}
    return [kept | {"explanations": list(dict.fromkeys(cells[name] for name in names if cells.get(name)))}]


def _esnli_source(split: str) -> SplitSource:
    base = "https://raw.githubusercontent.com/OanaMariaCamburu/e-SNLI/master/dataset"
    downloads = [Download(f"{base}/{name}", f"e-snli/{name}", sha256) for name, sha256 in _ESNLI_SHA256[split].items()]
    note = "the word-tokenised copy of Hase et al. (2020), with spaces before punctuation, stands in for e-SNLI's text"
    stand_in = FileLayout([f"e-snli/{split.replace('validation', 'dev')}.tsv"], note)
    hub = HubFiles("esnli/esnli", f"plain_text/{split}/*.parquet", "e-snli", "refs/convert/parquet")
    return SplitSource(hub, downloads, [FileLayout([f"e-snli/plain_text/{split}-*.parquet"]), stand_in])


def _read_cos_e(files: Sequence[TextFile], read_tables: TableReader) -> Iterator[Row]:
    """Join the questions to their explanations, which are published in a separate file and in a different order."""
    rows = list(read_tables(files))
    explanations = {row.cells.get("id"): row.cells for row in rows if "question" not in row.cells}
    for row in rows:
        if "question" in row.cells:
            if explanations and row.cells.get("id") not in explanations:
                raise InputError(f"{row.location}: CoS-E's file of explanations has no entry for this question.")
            yield row._replace(cells=explanations.get(row.cells.get("id"), {}) | row.cells)


def _convert_cos_e(cells: Cells) -> Iterable[Cells]:
    if "answerKey" in cells:
        choices = {choice["label"]: choice["text"] for choice in cells["question"]["choices"]}
        cells = {
            "id": cells["id"],
            "question": cells["question"]["stem"],
            "choices": list(choices.values()),
            "answer": choices[cells["answerKey"]],
            "abstractive_explanation": cells["explanation"]["open-ended"],
        }
    return [cells | {"listed_choices": " ".join(f"choice: {choice}" for choice in cells["choices"])}]


def _cos_e_source(split: str) -> SplitSource:
    stem = split.replace("validation", "dev")
    urls = (
        f"https://s3.amazonaws.com/commensenseqa/{stem}_rand_split.jsonl",  # sic
        f"https://raw.githubusercontent.com/salesforce/cos-e/master/data/v1.11/cose_{stem}_v1.11_processed.jsonl",
    )
    paths = [f"cos-e/v1.11/{url.rpartition('/')[2]}" for url in urls]
    downloads = list(map(Download, urls, paths, _COS_E_SHA256[split]))
    return SplitSource(HubFiles("Salesforce/cos_e", f"v1.11/{split}-*.parquet", "cos-e"), downloads)


_ESNLI_SPLITS = {split: _esnli_source(split) for split in _ESNLI_SHA256}
_COS_E_SPLITS = {split: _cos_e_source(split) for split in _COS_E_SHA256}
DATASETS = {
    "esnli": Dataset("e-SNLI (Camburu et al., 2018)", _ESNLI_SPLITS, _convert_esnli),
    "cos_e": Dataset("CoS-E 1.11 (Rajani et al., 2019)", _COS_E_SPLITS, _convert_cos_e, _read_cos_e),
}
