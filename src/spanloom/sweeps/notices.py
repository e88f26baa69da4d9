"""Shows each notice about the vocabulary once in a sweep, whose members mostly share their tokenizer."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

# Members that run in parallel are other processes, and only the text of their messages reaches the sweep.
_ABOUT_VOCABULARY = re.compile(r"\bvocabulary\b|\btokenizer")


class VocabularyNotices(logging.Filter):
    def __init__(self) -> None:
        super().__init__("spanloom")
        self._shown: set[str] = set()

    def is_repeat(self, message: str) -> bool:
        """Return whether this is a notice about the vocabulary that was passed here before, word for word."""
        if message in self._shown:
            return True
        if _ABOUT_VOCABULARY.search(message):
            self._shown.add(message)
        return False

    def filter(self, record: logging.LogRecord) -> bool:
        return not (super().filter(record) and self.is_repeat(record.getMessage()))


@contextmanager
def vocabulary_notices_once() -> Iterator[None]:
    """Filter the log's handlers, and not the loggers, so that each member's report still lists its own notices."""
    handlers = [*logging.getLogger("spanloom").handlers, *logging.getLogger().handlers]
    filters = {handler: VocabularyNotices() for handler in handlers}
    for handler, notices in filters.items():
        handler.addFilter(notices)
    try:
        yield
    finally:
        for handler, notices in filters.items():
            handler.removeFilter(notices)
