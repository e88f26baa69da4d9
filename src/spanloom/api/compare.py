"""The public `compare` and `report` functions. They only read what runs have stored, and don't import torch."""

from pathlib import Path

from spanloom.errors import InputError
from spanloom.reports.comparison import Address, local_out_path
from spanloom.reports.comparison import compare as compare  # It is defined in reports/, since sweeps call it too.
from spanloom.reports.run_page import write_report
from spanloom.reports.stored_runs import open_without_weights
from spanloom.runs.sweeps import SweepFolder
from spanloom.storage.stores import is_url


def report(run: Address, *, out: Address | None = None) -> Path:
    """Write an HTML report of the results so far, and return its path.

    Args:
        run: The folder or URL of a run, an evaluation or a sweep. It may still be in progress.
        out: The local .html file to write, required if `run` is a URL. Default: report.html in the run's folder.
    """
    if is_url(run) and out is None:
        raise InputError("For a URL, name the file to write with --out.")
    folder = open_without_weights(run)
    path = local_out_path(out) or folder.report
    if path.suffix != ".html":
        raise InputError(f"--out {path}: name a file that ends in .html.")
    if SweepFolder(folder.path).members():
        compare(folder.path, out=path)
    elif folder.exists or folder.read_results():
        write_report(folder, path)
    else:
        raise InputError(f"{run} is not the folder of a run, an evaluation or a sweep.")
    return path
