"""The GLUE benchmark (Wang et al., 2019)."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from spanloom.readers.files import TextFile
from spanloom.readers.rows import Row
from spanloom.tasks.benchmarks.dataset import Cells, Dataset, Download, FileLayout, HubFiles, SplitSource, TableReader

_ARCHIVES = {  # The name and SHA-256 of each task's .zip. MRPC has none, because a script makes its splits.
    "CoLA": ("CoLA", "f212fcd832b8f7b435fb991f101abf89f96b933ab400603bf198960dfc32cbff"),
    "SST-2": ("SST-2", "d67e16fb55739c1b32cdce9877596db1c127dc322d93c082281f64057c16deaa"),
    "QQP": ("QQP-clean", "40e7c862c04eb26ee04b67fd900e76c45c6ba8e6d8fab4f8f1f8072a1a3fbae0"),
    "STS-B": ("STS-B", "e60a6393de5a8b5b9bac5020a1554b54e3691f9d600b775bd131e613ac179c85"),
    "MNLI": ("MNLI", "e7c1d896d26ed6caf700110645df426cc2d8ebf02a5ab743d5a5c68ac1c83633"),
    "QNLI": ("QNLIv2", "e634e78627a29adaecd4f955359b22bf5e70f2cbd93b493f2d624138a0c0e5f5"),
    "RTE": ("RTE", "6bf86de103ecd335f3441bd43574d23fef87ecc695977a63b82d5efb206556ee"),
    "WNLI": ("WNLI", "ae0e8e4d16f4d46d4a0a566ec7ecceccfd3fbfaa4a7a4b4e02848c0f2561ac46"),
}


def _read(files: Sequence[TextFile], read_tables: TableReader) -> Iterator[Row]:
    """Read the files as tables, supplying the header that CoLA's labelled files lack."""
    for file in files:
        first_row = next(file.lines(), "").split("\t") if file.suffix == ".tsv" else []
        is_headerless = len(first_row) == 4 and first_row[1] in ("0", "1")
        yield from read_tables([file], ["source", "label", "mark", "sentence"] if is_headerless else None)


def _convert_stsb(cells: Cells) -> Iterable[Cells]:
    """Round the similarity to steps of 0.2, as in T5. The inner rounding makes the hub's float32 match the decimal."""
    score = float(cells.get("score") or cells.get("label") or -1)
    return [cells | {"rounded": f"{round(round(score * 5, 4)) / 5:.1f}" if score >= 0 else ""}]


def _source(name: str, split: str) -> SplitSource:
    hub = HubFiles("nyu-mll/glue", f"{name.lower().replace('-', '')}/{split}-*.parquet", "glue")
    path = f"glue/{name}/{split.replace('validation', 'dev')}.tsv"
    if name not in _ARCHIVES:
        return SplitSource(hub, [], [FileLayout([path])])
    archive, sha256 = _ARCHIVES[name]
    download = Download(f"https://dl.fbaipublicfiles.com/glue/data/{archive}.zip", path, sha256)
    if name == "RTE" and split != "test":  # SuperGLUE has the same pairs.
        return SplitSource(hub, [download], [FileLayout([f"superglue/RTE/{split.replace('validation', 'val')}.jsonl"])])
    return SplitSource(hub, [download])


def _dataset(name: str, authors: str, **options: Any) -> Dataset:
    suffixes = ("_matched", "_mismatched") if name == "MNLI" else ("",)
    splits = ["train", *(split + suffix for split in ("validation", "test") for suffix in suffixes)]
    return Dataset(f"{name} ({authors})", {split: _source(name, split) for split in splits}, read=_read, **options)


_MRPC_ALIASES = {"label": "Quality", "sentence1": "#1 String", "sentence2": "#2 String"}
_MNLI_ALIASES = {"label": "gold_label", "premise": "sentence1", "hypothesis": "sentence2"}
_RTE_ALIASES = {"sentence1": "premise", "sentence2": "hypothesis"}
DATASETS = {
    "glue/cola": _dataset("CoLA", "Warstadt et al., 2019"),
    "glue/sst2": _dataset("SST-2", "Socher et al., 2013"),
    "glue/mrpc": _dataset("MRPC", "Dolan and Brockett, 2005", aliases=_MRPC_ALIASES),
    "glue/qqp": _dataset("QQP", "Quora, 2017", aliases={"label": "is_duplicate"}),
    "glue/stsb": _dataset("STS-B", "Cer et al., 2017", convert=_convert_stsb),
    "glue/mnli": _dataset("MNLI", "Williams et al., 2018", aliases=_MNLI_ALIASES),
    "glue/qnli": _dataset("QNLI", "Rajpurkar et al., 2016; Wang et al., 2019"),
    "glue/rte": _dataset("RTE", "Dagan et al., 2006, and later challenges", aliases=_RTE_ALIASES),
    "glue/wnli": _dataset("WNLI", "Levesque et al., 2012"),
}
