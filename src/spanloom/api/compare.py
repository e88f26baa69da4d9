"""`compare` and `report`. They read what runs have stored, and need no torch."""

import math
import os
from collections.abc import Collection, Sequence
from pathlib import Path

from spanloom.errors import InputError
from spanloom.reports import comparison
from spanloom.reports.comparison import Address, Comparison
from spanloom.reports.formats import write_comparison
from spanloom.reports.run_page import write_report
from spanloom.reports.stored import light_copy
from spanloom.runs.sweeps import SweepFolder
from spanloom.storage.files import expand_user
from spanloom.storage.stores import is_url


def compare(
    runs: Address | Sequence[Address],
    *,
    baseline: Address | None = None,
    best_of: Collection[str] = (),
    split: str | None = None,
    metrics: Collection[str] = (),
    price_per_hour: float | None = None,
    out: Address | None = None,
) -> Comparison:
    """Compare runs, evaluations and sweeps. `out` is a file whose ending names its format, or a folder for all."""
    if price_per_hour is not None and not 0 <= price_per_hour < math.inf:
        raise InputError("--price-per-hour can't be negative.")
    path = _local(out)
    if path and path.name in ("results.json", "run.json", "sweep.json"):
        raise InputError(f"{path.name} is the name of a run's own file. Choose another --out.")
    best_of, metrics = ([own] if isinstance(own, str) else own for own in (best_of, metrics))
    result = comparison.compare(
        runs, os.fspath(baseline) if baseline else None, best_of, split, metrics, price_per_hour
    )
    if path:
        write_comparison(result, path)
    return result


def report(run: Address, *, out: Address | None = None) -> Path:
    """Draw the page of a run, an evaluation or a sweep as it stands, live or not. Returns its file."""
    if is_url(run) and out is None:
        raise InputError("For a URL, name the file to write with --out.")
    folder = light_copy(run)
    if (path := _local(out) or folder.report).suffix != ".html":
        raise InputError(f"--out {path}: name a file that ends in .html.")
    if SweepFolder(folder.path).members():
        write_comparison(comparison.compare(folder.path), path)
    elif folder.exists or folder.read_results():
        write_report(folder, path)
    else:
        raise InputError(f"{run} is not the folder of a run, an evaluation or a sweep.")
    return path


def _local(out: Address | None) -> Path | None:
    if is_url(out):
        raise InputError("--out must be on this machine.")
    return None if out is None else expand_user(out)
