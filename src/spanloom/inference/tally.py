"""Counts what was wrong with the rows of a job, and warns of each problem once."""

import logging
from collections import Counter
from collections.abc import Sequence

from spanloom.errors import InputError
from spanloom.inference.rows import RowResult
from spanloom.readers.bad_rows import EMPTY
from spanloom.readers.rows import Row
from spanloom.tasks.prompt import Prompt

log = logging.getLogger(__name__)
_FACTS = ("is_truncated", "has_unknown", "at_limit", "lacks_mask")


class Tally:
    def __init__(self, prompt: Prompt, generates: bool) -> None:
        self._prompt = prompt
        self._generates = generates
        self.counts: Counter[str] = Counter()
        self.first_problem = ""  # of a row that could not be read

    def add_rows(self, rows: Sequence[Row]) -> None:
        problems = [row.problem for row in rows if row.problem and row.problem != EMPTY]
        self.counts["rows"] += len(rows)
        self.counts["readable"] += sum(not row.problem and any(row.fields.values()) for row in rows)
        self.counts["unreadable"] += len(problems)
        self.first_problem = self.first_problem or next(iter(problems), "")

    def add(self, results: Sequence[RowResult]) -> None:
        self.counts["inputs"] += sum(not result.is_empty for result in results)
        for fact in _FACTS:
            self.counts[fact] += sum(getattr(result, fact) for result in results)

    def check_masks(self) -> None:
        """Raise InputError if a masked language model has had nothing to fill in."""
        if 0 < self.counts["lacks_mask"] == self.counts["inputs"]:
            where = f"first {self._prompt.input_length} tokens"
            raise InputError(
                f"This model has no classifier, so it fills in [MASK], and no input has one in its {where}."
            )

    def warn(self) -> None:
        self.check_masks()
        if unreadable := self.counts["unreadable"]:
            share = f"{unreadable:,} of {self.counts['rows']:,}"
            log.warning(
                "%s rows could not be read, and have an empty prediction. The first is %s", share, self.first_problem
            )
        prompt = self._prompt
        has_windows = prompt.predicts and not self._generates
        advice = ". With --long-inputs windows, all of each is read" if has_windows else ""
        problems = {
            "lacks_mask": f"inputs have no [MASK] in their first {prompt.input_length} tokens",
            "is_truncated": f"inputs were truncated to {prompt.input_length} tokens{advice}",
            "has_unknown": "inputs have characters that the vocabulary lacks",
            "at_limit": f"outputs reached the limit of {prompt.target_length} tokens (--max-tokens)",
        }
        for fact, problem in problems.items():
            if count := self.counts[fact]:
                log.warning("%s of %s %s.", f"{count:,}", f"{self.counts['inputs']:,}", problem)
