"""The public `compare` and `report` functions. They only read what runs have stored, and don't import torch."""

import math
import os
from collections.abc import Collection, Sequence
from pathlib import Path

from spanloom.errors import InputError
from spanloom.reports import comparison
from spanloom.reports.comparison import Address, Comparison
from spanloom.reports.formats import write_comparison
from spanloom.reports.run_page import write_report
from spanloom.reports.stored_runs import open_without_weights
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
    """Compare runs by score, time and cost, and return the comparison. Runs that differ only in seed are averaged.

    Args:
        runs: The folders or URLs of finished runs, evaluations or sweeps.
        baseline: What to test differences against: a run's name or folder, a sweep, a variant or "KEY=VALUE".
        best_of: Recipe keys. Of the runs that differ only in these, the best on validation is kept.
        split: The split to show. Default: for each task, the last of train, validation and test that all runs have.
        metrics: The metrics to show, or "all". Default: each task's first.
        price_per_hour: The price from which to compute costs, in place of the recipes' prices.
        out: A local .html, .md, .csv, .tex or .json file to write, or a folder in which to write all five.
    """
    if price_per_hour is not None and not 0 <= price_per_hour < math.inf:
        raise InputError("--price-per-hour can't be negative.")
    path = _local_path(out)
    if path and path.name in ("results.json", "run.json", "sweep.json"):
        raise InputError(f"The name {path.name} is reserved for a run's files. Choose another --out.")
    best_of = [best_of] if isinstance(best_of, str) else best_of
    metrics = [metrics] if isinstance(metrics, str) else metrics
    baseline = os.fspath(baseline) if baseline else None
    result = comparison.compare(runs, baseline, best_of, split, metrics, price_per_hour)
    if path:
        write_comparison(result, path)
    return result


def report(run: Address, *, out: Address | None = None) -> Path:
    """Write an HTML report of the results so far, and return its path.

    Args:
        run: The folder or URL of a run, an evaluation or a sweep. It may still be in progress.
        out: The local .html file to write, required if `run` is a URL. Default: report.html in the run's folder.
    """
    if is_url(run) and out is None:
        raise InputError("For a URL, name the file to write with --out.")
    folder = open_without_weights(run)
    path = _local_path(out) or folder.report
    if path.suffix != ".html":
        raise InputError(f"--out {path}: name a file that ends in .html.")
    if SweepFolder(folder.path).members():
        write_comparison(comparison.compare(folder.path), path)
    elif folder.exists or folder.read_results():
        write_report(folder, path)
    else:
        raise InputError(f"{run} is not the folder of a run, an evaluation or a sweep.")
    return path


def _local_path(out: Address | None) -> Path | None:
    if is_url(out):
        raise InputError("--out must be a local path, not a URL.")
    return None if out is None else expand_user(out)
