"""CNN/DailyMail summarization, in the cased and non-anonymized version."""

import hashlib
from collections.abc import Iterator, Sequence

from spanloom.readers.files import TextFile
from spanloom.readers.rows import Row
from spanloom.tasks.benchmarks.dataset import Cells, Dataset, FileLayout, HubFiles, SplitSource, TableReader

_SENTENCE_ENDINGS = tuple(".!?'`\"’”)")


def _read(files: Sequence[TextFile], read_tables: TableReader) -> Iterator[Row]:
    """Read tables, or the publisher's layout: a list of URLs per split, and a file per story named by a URL's hash."""
    stories = {file.path.stem: file for file in files if file.suffix == ".story"}
    for file in files:
        if file.suffix == ".txt":
            for line_number, url in enumerate(map(str.strip, file.lines()), 1):
                if not url:
                    continue
                name = hashlib.sha1(url.encode(), usedforsecurity=False).hexdigest()
                if name not in stories:
                    raise file.error(line_number, f"its story, {name}.story, is missing.")
                cells = _parse_story(stories[name])
                if all(cells.values()):
                    yield Row({}, cells | {"id": name}, stories[name].path, 1, "")
        elif file.suffix != ".story":
            yield from read_tables([file])


def _parse_story(file: TextFile) -> Cells:
    sections: dict[str, list[str]] = {"article": [], "highlights": []}
    section = "article"
    for line in filter(None, map(str.strip, TextFile(file.path, "utf-8").lines())):
        if line.startswith("@highlight"):
            section = "highlights"
        else:  # Captions and highlights lack their full stop.
            sections[section].append(line if line.endswith(_SENTENCE_ENDINGS) else f"{line} .")
    return {"article": " ".join(sections["article"]), "highlights": "\n".join(sections["highlights"])}


def _source(split: str) -> SplitSource:
    # The publisher's archives are on Google Drive, which gives scripts a web page instead. So only the hub is used.
    url_list = f"cnn_dailymail/url_lists/all_{split.replace('validation', 'val')}.txt"
    stories = FileLayout([url_list, "cnn_dailymail/cnn/stories/*.story", "cnn_dailymail/dailymail/stories/*.story"])
    layouts = [stories, FileLayout([f"cnn_dailymail/{split}.csv"])]
    if split == "validation":
        layouts.append(
            FileLayout(["cnn_dailymail/validation_subset.csv"], "a subset stands in for the validation split")
        )
    return SplitSource(HubFiles("abisee/cnn_dailymail", f"3.0.0/{split}-*.parquet", "cnn_dailymail"), [], layouts)


_SPLITS = {split: _source(split) for split in ("train", "validation", "test")}
DATASETS = {"cnn_dailymail": Dataset("CNN/DailyMail (Hermann et al., 2015; See et al., 2017)", _SPLITS, read=_read)}
