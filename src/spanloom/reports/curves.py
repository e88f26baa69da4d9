"""Turns a run's training log, train.jsonl, into charts with a bounded number of points."""

import json
import logging
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.json
from numpy.typing import NDArray

from spanloom.reports.charts import Chart, Series, make_chart

log = logging.getLogger(__name__)
MAX_POINTS = 400
_COLUMNS = ("step", "loss", "learning_rate", "gradient_norm", "tokens", "seconds")


def training_charts(path: Path) -> list[Chart]:
    """Plot the mean of each bin of steps, with a band from its minimum to its maximum so that spikes stay visible."""
    columns = _read_log(path)
    size = len(columns["step"])
    if size == 0:
        return []
    bin_starts = np.unique(np.linspace(0, size, MAX_POINTS, endpoint=False).astype(int))
    bin_ends = np.append(bin_starts[1:], size) - 1  # inclusive
    steps = columns["step"][bin_ends].tolist()
    charts = []
    for name in ("loss", "learning_rate", "gradient_norm"):
        means = np.add.reduceat(columns[name], bin_starts) / (bin_ends - bin_starts + 1)
        lows = np.minimum.reduceat(columns[name], bin_starts).tolist() if size > MAX_POINTS else []
        highs = np.maximum.reduceat(columns[name], bin_starts).tolist() if size > MAX_POINTS else []
        series = Series(name, steps, means.tolist(), lows, highs, has_dots=size == 1)
        charts.append(make_chart(name.replace("_", " "), "step", [series]))
    tokens, seconds = (
        np.diff(columns[name][bin_ends], prepend=0) for name in ("tokens", "seconds")
    )  # logged as totals
    throughput = Series("throughput", steps, (tokens / np.maximum(seconds, 1e-4)).tolist(), has_dots=size == 1)
    return [*charts, make_chart("tokens per second", "step", [throughput])]


def _read_log(path: Path) -> dict[str, NDArray[np.float64]]:
    content = path.read_bytes() if path.is_file() else b""
    schema = pyarrow.schema([(name, pyarrow.float64()) for name in _COLUMNS])
    options = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
    try:
        table = pyarrow.json.read_json(pyarrow.BufferReader(content), parse_options=options)
    except pyarrow.ArrowInvalid:  # The log is empty, or a crash has truncated a line. Keep the lines that parse.
        rows = []
        for line in content.splitlines():
            with suppress(ValueError, TypeError):
                rows.append(dict(json.loads(line)))
        table = pyarrow.Table.from_pylist(rows, schema)
    table = table.drop_null()
    if (damaged := len(content.splitlines()) - len(table)) > 0:
        log.warning("%s is damaged, so the curves lack %d of its lines, and any that were cut off.", path, damaged)
    return {name: table[name].to_numpy() for name in _COLUMNS}
