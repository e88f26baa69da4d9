"""SQuAD 1.1."""

import re
import string
from collections.abc import Iterable

from spanloom.tasks.benchmarks.dataset import Cells, Copy, Dataset, ModelSource, OnHub, Published

_FILES = {
    "train": ("train-v1.1.json", "3527663986b8295af4f7fcdff1ba1ff3f72d07d61a20f487cb238a6ef92fd955"),
    "validation": ("dev-v1.1.json", "95aa6a52d5d6a735563366753ca50492a658031da74f301ac5238b03966972c9"),
}
_MARK = re.compile(f"[{re.escape(string.punctuation)}]")


def _spaced(text: str) -> str:
    """T5 was trained with spaces around punctuation, and is scored against answers in that form."""
    return " ".join(_MARK.sub(r" \g<0> ", text).split())


def _convert(cells: Cells) -> Iterable[Cells]:
    given = cells.get("answers") or cells.get("answer") or []
    texts = given["text"] if isinstance(given, dict) else [given] if isinstance(given, str) else given
    answers = [_spaced(text["text"] if isinstance(text, dict) else text) for text in texts]
    spaced = {name: _spaced(cells[name]) for name in ("question", "context")}
    return [{"id": cells.get("id"), "title": cells.get("title"), "answers": answers} | spaced]


DATASETS = {
    "squad": Dataset(
        "SQuAD 1.1 (Rajpurkar et al., 2016)",
        {
            split: ModelSource(
                [Copy([f"squad/{name}"])],
                [Published(f"https://rajpurkar.github.io/SQuAD-explorer/dataset/{name}", f"squad/{name}", sha256)],
                OnHub("rajpurkar/squad", f"plain_text/{split}-*.parquet", "squad"),
            )
            for split, (name, sha256) in _FILES.items()
        },
        _convert,
    )
}
