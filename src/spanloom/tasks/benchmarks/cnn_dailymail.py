"""CNN/DailyMail, cased and not anonymised."""

import hashlib
from collections.abc import Iterator, Sequence

from spanloom.readers.files import TextFile
from spanloom.readers.rows import Row
from spanloom.tasks.benchmarks.dataset import Cells, Copy, Dataset, ModelSource, OnHub, Tables

_CLOSING = tuple(".!?'`\"’”)")
_SUBSET = Copy(["cnn_dailymail/validation_subset.csv"], "a subset stands in for the validation split")


def _read(files: Sequence[TextFile], tables: Tables) -> Iterator[Row]:
    """The publisher has a file for each story, named by the hash of its address, and a list for each split."""
    stories = {file.path.stem: file for file in files if file.suffix == ".story"}
    for file in files:
        if file.suffix == ".txt":
            for number, url in enumerate(map(str.strip, file.lines()), 1):
                if url and (name := hashlib.sha1(url.encode(), usedforsecurity=False).hexdigest()) not in stories:
                    raise file.error(number, f"its story, {name}.story, is missing.")
                if url and all((cells := _story(stories[name])).values()):
                    yield Row({}, cells | {"id": name}, stories[name].path, 1, "")
        elif file.suffix != ".story":
            yield from tables([file])


def _story(file: TextFile) -> Cells:
    parts: tuple[list[str], list[str]] = [], []
    in_highlights = False
    for line in filter(None, map(str.strip, TextFile(file.path, "utf-8").lines())):
        if line.startswith("@highlight"):
            in_highlights = True
        else:  # Captions and highlights lack their full stop.
            parts[in_highlights].append(line if line.endswith(_CLOSING) else f"{line} .")
    return {"article": " ".join(parts[0]), "highlights": "\n".join(parts[1])}


def _source(split: str) -> ModelSource:
    # The publisher's archives are on Google Drive, which serves programs a page instead. So the hub is the source.
    urls = f"cnn_dailymail/url_lists/all_{split.replace('validation', 'val')}.txt"
    stories = Copy([urls, "cnn_dailymail/cnn/stories/*.story", "cnn_dailymail/dailymail/stories/*.story"])
    copies = [stories, Copy([f"cnn_dailymail/{split}.csv"]), *[_SUBSET] * (split == "validation")]
    return ModelSource(copies, [], OnHub("abisee/cnn_dailymail", f"3.0.0/{split}-*.parquet", "cnn_dailymail"))


DATASETS = {
    "cnn_dailymail": Dataset(
        "CNN/DailyMail (Hermann et al., 2015; See et al., 2017)",
        {split: _source(split) for split in ("train", "validation", "test")},
        read=_read,
    )
}
