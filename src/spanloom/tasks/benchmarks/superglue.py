"""The SuperGLUE benchmark (Wang et al., 2019)."""

import re
from collections.abc import Iterator
from typing import Any

from spanloom.tasks.benchmarks.dataset import Cells, Dataset, Download, FileLayout, HubFiles, SplitSource
from spanloom.tasks.benchmarks.pronouns import convert_wsc

_SHA256 = {
    "AX-b": "43b45c55a273575c58a33cd68f10a971f83daa3aa223bfbc4077b92fbdf960b3",
    "AX-g": "2d4e00d3a7d23d2c3787ee4c1382cc81a72cb05a76fc9d78d142949247ed61b9",
    "BoolQ": "853fbe7922f70c59629f06a39e8d9ca440c3d740e760fd3b87a5ddf3dcba2436",
    "CB": "8d641383298d54554066ba1c93f56ae7410af75df621b90c63028806bbbbb535",
    "COPA": "405906cddac74bc1e1ce8220f1107d1025b66a25ef10149d91b10bb30651125f",
    "MultiRC": "b3cd440856e72eb166b2edcd37b798455f1ebd51f2c3de64c0c2a4e1971d2737",
    "ReCoRD": "30c7b651ab21b8bf8fab986495cd1084333010e040548f861b839eec0044ac18",
    "RTE": "6310aab3f000424c9d0318a1ff20692e07c7f4aa15e8f17a5972ea0a35c398b9",
    "WiC": "ee7e67f4ae9eafbf533780faa198e62167f3cda54256cdf261877be3c0e90900",
    "WSC": "2ed6dfa94556b4a128ff0441efe365b2e883124e7e6aa00fb8d3a6cb1fd520a9",
}
_FEWGLUE_STEMS = {"train": "train", "validation": "dev32"}


def _convert_multirc(cells: Cells) -> Iterator[Cells]:
    """Yield one row per answer option, without HTML tags. The hub's rows are already flat."""
    rows = [cells]
    if "passage" in cells:
        rows = [
            {"paragraph": cells["passage"]["text"], "question": question["question"], "answer": answer["text"]}
            | {"label": answer.get("label")}
            | {"idx": {"paragraph": cells["idx"], "question": question["idx"], "answer": answer["idx"]}}
            for question in cells["passage"]["questions"]
            for answer in question["answers"]
        ]
    for row in rows:
        texts = {key: re.sub("</?b>", "", row[key].replace("<br>", " ")) for key in ("question", "answer", "paragraph")}
        yield row | texts | {"question_id": f"{row['idx']['paragraph']}/{row['idx']['question']}"}


def _convert_record(cells: Cells) -> Iterator[Cells]:
    """Yield one row per query, with the highlights as sentences. The hub's rows are already flat."""
    rows = [cells]
    if "qas" in cells:
        text = cells["passage"]["text"]
        entities = [text[int(span["start"]) : int(span["end"]) + 1] for span in cells["passage"]["entities"]]
        rows = [
            {"passage": text, "query": query["query"], "entities": entities}
            | {"answers": [answer["text"] for answer in query.get("answers", [])]}
            | {"idx": {"passage": cells["idx"], "query": query["idx"]}}
            for query in cells["qas"]
        ]
    for row in rows:
        passage = re.sub(r"""([.?!"'])\n@highlight\n""", r"\1 ", row["passage"]).replace("\n@highlight\n", ". ")
        deduplicated = {"entities": ", ".join(sorted(set(row["entities"]))), "answers": sorted(set(row["answers"]))}
        yield {"passage": passage, "query": row["query"], "idx": row["idx"]} | deduplicated


def _dataset(name: str, authors: str, **options: Any) -> Dataset:
    hub_config = "wsc.fixed" if name == "WSC" else name.lower().replace("-", "")
    url = f"https://dl.fbaipublicfiles.com/glue/superglue/data/v2/{name}.zip"
    stems = {"test": name} if name.startswith("AX") else {"train": "train", "validation": "val", "test": "test"}
    splits = {}
    for split, stem in stems.items():
        layouts = [FileLayout([f"superglue/wsc/{split}-*.parquet"])] if name == "WSC" else []
        if split in _FEWGLUE_STEMS:
            note = f"FewGLUE's 32 rows from the training set stand in for the {split} split"
            layouts.append(FileLayout([f"fewglue/{name}/{_FEWGLUE_STEMS[split]}.jsonl"], note))
        hub = HubFiles("aps/super_glue", f"{hub_config}/{split}-*.parquet", "superglue")
        splits[split] = SplitSource(hub, [Download(url, f"superglue/{name}/{stem}.jsonl", _SHA256[name])], layouts)
    return Dataset(f"{name} ({authors})", splits, **options)


DATASETS = {
    "superglue/boolq": _dataset("BoolQ", "Clark et al., 2019"),
    "superglue/cb": _dataset("CB", "de Marneffe et al., 2019"),
    "superglue/copa": _dataset("COPA", "Roemmele et al., 2011"),
    "superglue/multirc": _dataset("MultiRC", "Khashabi et al., 2018", convert=_convert_multirc),
    "superglue/record": _dataset("ReCoRD", "Zhang et al., 2018", convert=_convert_record),
    "superglue/rte": _dataset("RTE", "Dagan et al., 2006, and later challenges"),
    "superglue/wic": _dataset("WiC", "Pilehvar and Camacho-Collados, 2019"),
    "superglue/wsc": _dataset("WSC", "Levesque et al., 2012", convert=convert_wsc),
    "superglue/axb": _dataset("AX-b", "Wang et al., 2019", aliases={"premise": "sentence1", "hypothesis": "sentence2"}),
    "superglue/axg": _dataset("AX-g", "Rudinger et al., 2018"),
}
