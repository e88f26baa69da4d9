"""SQuAD 1.1 question answering."""

import re
import string
from collections.abc import Iterable

from spanloom.readers.annotations import parse_answers
from spanloom.tasks.benchmarks.dataset import Cells, Dataset, Download, HubFiles, SplitSource

_FILES = {
    "train": ("train-v1.1.json", "3527663986b8295af4f7fcdff1ba1ff3f72d07d61a20f487cb238a6ef92fd955"),
    "validation": ("dev-v1.1.json", "95aa6a52d5d6a735563366753ca50492a658031da74f301ac5238b03966972c9"),
}
_PUNCTUATION = re.compile(f"[{re.escape(string.punctuation)}]")


def _pad_punctuation(text: str) -> str:
    """Put spaces around punctuation. T5 was trained on text in this form, and is scored against such answers."""
    return " ".join(_PUNCTUATION.sub(r" \g<0> ", text).split())


def _convert(cells: Cells) -> Iterable[Cells]:
    answers = cells.get("answers") or cells.get("answer") or []
    if isinstance(answers, dict):
        answers = answers["text"]
    elif isinstance(answers, str):
        answers = [answers]
    answers = [_pad_punctuation(answer["text"] if isinstance(answer, dict) else answer) for answer in answers]
    texts = {name: _pad_punctuation(cells[name]) for name in ("question", "context")}
    return [{"id": cells.get("id"), "title": cells.get("title"), "answers": answers} | texts]


def _convert_for_spans(cells: Cells) -> Iterable[Cells]:
    found = parse_answers(cells.get("answers") or cells.get("answer"))
    answers = [{"text": answer.text, "answer_start": str(answer.start)} for answer in found]
    texts = {name: cells[name] for name in ("question", "context")}
    return [{"id": cells.get("id"), "title": cells.get("title"), "answers": answers} | texts]


def _source(split: str) -> SplitSource:
    name, sha256 = _FILES[split]
    download = Download(f"https://rajpurkar.github.io/SQuAD-explorer/dataset/{name}", f"squad/{name}", sha256)
    return SplitSource(HubFiles("rajpurkar/squad", f"plain_text/{split}-*.parquet", "squad"), [download])


_SPLITS = {split: _source(split) for split in _FILES}
DATASETS = {
    "squad": Dataset("SQuAD 1.1 (Rajpurkar et al., 2016)", _SPLITS, _convert, convert_for_spans=_convert_for_spans)
}
