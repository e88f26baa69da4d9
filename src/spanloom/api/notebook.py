"""Shows progress and results in a Jupyter notebook, with IPython's own display and no widgets."""

import html
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, ParamSpec

from spanloom.progress import SILENT, Bar, Progress

Arguments = ParamSpec("Arguments")
_SECONDS_BETWEEN_UPDATES = 0.2


class NotebookProgress(Progress):
    """Draws the bars that are open in one output of the cell."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._handle: Any = None
        self._drawn_at = 0.0

    @contextmanager
    def bar(self, label: str, total: int, done: int = 0) -> Iterator[Bar]:
        index = len(self._lines)
        self._lines.append("")

        def move(done: int, detail: str = "") -> None:
            amounts = f' value="{done}" max="{total}"' if total else ""
            count = f"{done:,}/{total:,}" if total else f"{done:,}"
            self._lines[index] = f"<div><progress{amounts}></progress> {html.escape(f'{label} {count} {detail}')}</div>"
            if time.monotonic() - self._drawn_at >= _SECONDS_BETWEEN_UPDATES:
                self._draw()

        try:
            move(done)
            yield move
        finally:
            del self._lines[index:]
            self._draw()

    def _draw(self) -> None:
        from IPython.display import display

        content = {"text/html": "".join(self._lines)}
        self._drawn_at = time.monotonic() if self._lines else 0.0
        if self._handle:
            self._handle.update(content, raw=True)
        else:
            self._handle = display(content, raw=True, display_id=True)


class ResultsTable(dict[str, Any]):
    """The content of results.json, which a notebook shows as tables."""

    def _repr_html_(self) -> str | None:
        from spanloom.reports.run_page import results_as_html

        return results_as_html(self) if "best_step" in self else None


def choose_progress(progress: Progress) -> Progress:
    """In a notebook, draw bars unless the caller gave a `Progress` of their own."""
    return NotebookProgress() if progress is SILENT and _is_notebook() else progress


def _is_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def shown_in_notebooks(function: Callable[Arguments, dict[str, Any]]) -> Callable[Arguments, dict[str, Any]]:
    """Decorate a function that takes `progress` and returns results. Outside a notebook, nothing changes."""

    @wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> dict[str, Any]:
        given: Any = keywords.get("progress", SILENT)
        keywords["progress"] = choose_progress(given)
        results = function(*arguments, **keywords)
        return ResultsTable(results) if _is_notebook() else results

    return call
