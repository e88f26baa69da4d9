"""GLUE (Wang et al., 2019)."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from spanloom.readers.files import TextFile
from spanloom.readers.rows import Row
from spanloom.tasks.benchmarks.dataset import Cells, Copy, Dataset, ModelSource, OnHub, Published, Tables, renamed

_ARCHIVES = {
    "CoLA": ("CoLA", "f212fcd832b8f7b435fb991f101abf89f96b933ab400603bf198960dfc32cbff"),
    "SST-2": ("SST-2", "d67e16fb55739c1b32cdce9877596db1c127dc322d93c082281f64057c16deaa"),
    "QQP": ("QQP-clean", "40e7c862c04eb26ee04b67fd900e76c45c6ba8e6d8fab4f8f1f8072a1a3fbae0"),
    "STS-B": ("STS-B", "e60a6393de5a8b5b9bac5020a1554b54e3691f9d600b775bd131e613ac179c85"),
    "MNLI": ("MNLI", "e7c1d896d26ed6caf700110645df426cc2d8ebf02a5ab743d5a5c68ac1c83633"),
    "QNLI": ("QNLIv2", "e634e78627a29adaecd4f955359b22bf5e70f2cbd93b493f2d624138a0c0e5f5"),
    "RTE": ("RTE", "6bf86de103ecd335f3441bd43574d23fef87ecc695977a63b82d5efb206556ee"),
    "WNLI": ("WNLI", "ae0e8e4d16f4d46d4a0a566ec7ecceccfd3fbfaa4a7a4b4e02848c0f2561ac46"),
}  # MRPC has none: its splits are made by a script.


def _read(files: Sequence[TextFile], tables: Tables) -> Iterator[Row]:
    """CoLA's labelled files have no header."""
    for file in files:
        cells = next(file.lines(), "").split("\t") if file.suffix == ".tsv" else []
        is_bare = len(cells) == 4 and cells[1] in ("0", "1")
        yield from tables([file], ["source", "label", "mark", "sentence"] if is_bare else None)


def _stsb(cells: Cells) -> Iterable[Cells]:
    """T5 writes the similarity in steps of 0.2. Float32, as on the hub, must round as the decimal does."""
    score = float(cells.get("score") or cells.get("label") or -1)
    return [cells | {"rounded": f"{round(round(score * 5, 4)) / 5:.1f}" if score >= 0 else ""}]


def _dataset(name: str, authors: str, convert: Callable[[Cells], Iterable[Cells]] | None = None) -> Dataset:
    splits = ["train", "validation", "test"]
    if name == "MNLI":
        splits[1:] = [f"{split}_{kind}" for split in splits[1:] for kind in ("matched", "mismatched")]
    published = []
    if name in _ARCHIVES:
        archive, sha256 = _ARCHIVES[name]
        published = [Published(f"https://dl.fbaipublicfiles.com/glue/data/{archive}.zip", f"glue/{name}", sha256)]
    sources = {}
    for split in splits:
        copies = [Copy([f"glue/{name}/{split.replace('validation', 'dev')}.tsv"])]
        if name == "RTE" and split != "test":  # SuperGLUE has the same pairs.
            copies.append(Copy([f"superglue/RTE/{split.replace('validation', 'val')}.jsonl"]))
        hub = OnHub("nyu-mll/glue", f"{name.lower().replace('-', '')}/{split}-*.parquet", "glue")
        sources[split] = ModelSource(copies, published, hub)
    return Dataset(f"{name} ({authors})", sources, convert or renamed(), _read)


DATASETS = {
    "glue/cola": _dataset("CoLA", "Warstadt et al., 2019"),
    "glue/sst2": _dataset("SST-2", "Socher et al., 2013"),
    "glue/mrpc": _dataset(
        "MRPC", "Dolan and Brockett, 2005", renamed(label="Quality", sentence1="#1 String", sentence2="#2 String")
    ),
    "glue/qqp": _dataset("QQP", "Quora, 2017", renamed(label="is_duplicate")),
    "glue/stsb": _dataset("STS-B", "Cer et al., 2017", _stsb),
    "glue/mnli": _dataset(
        "MNLI", "Williams et al., 2018", renamed(label="gold_label", premise="sentence1", hypothesis="sentence2")
    ),
    "glue/qnli": _dataset("QNLI", "Rajpurkar et al., 2016; Wang et al., 2019"),
    "glue/rte": _dataset(
        "RTE", "Dagan et al., 2006, and later challenges", renamed(sentence1="premise", sentence2="hypothesis")
    ),
    "glue/wnli": _dataset("WNLI", "Levesque et al., 2012"),
}
