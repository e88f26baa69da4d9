"""Pins hf:// data to commits, so that a queued or restarted job reads the rows that `submit` checked."""

import logging
import re

from spanloom.recipe.document import Document, Keys, map_strings
from spanloom.recipe.keys import find_key
from spanloom.recipe.loading import resolve_values
from spanloom.storage.hub_data import HubPath
from spanloom.storage.offline import is_offline

log = logging.getLogger(__name__)


class DataPinner:
    """Asks the hub once for each repository, so that all files and all jobs of a submission get the same commit."""

    def __init__(self) -> None:
        self._commits: dict[tuple[str, str, str | None], str | None] = {}

    def pin_recipe(self, document: Document) -> Document:
        def pin_value(keys: Keys, text: str) -> str:
            return self.pin(text) if find_key(keys).path == "data" else text

        values = resolve_values(document)
        pinned = map_strings(pin_value, values)
        return document if pinned == values else Document(pinned, document.origins)

    def pin(self, location: str) -> str:
        """Return an hf:// URL with a commit in place of its branch or tag, and any other location as it is."""
        if not location.startswith("hf://"):
            return location
        path = HubPath.parse(location)
        if re.fullmatch("[0-9a-f]{40}", path.revision or ""):
            return location
        key = path.repo_type, path.repository, path.revision
        if key not in self._commits:
            self._commits[key] = _find_commit(path)
        if not (commit := self._commits[key]):
            return location
        prefix = "datasets/" if path.repo_type == "dataset" else ""
        return f"hf://{prefix}{path.repository}@{commit}/{path.pattern}"


def _find_commit(path: HubPath) -> str | None:
    from huggingface_hub import HfApi

    reason = "downloads are switched off"
    if not is_offline():
        try:
            return HfApi().repo_info(path.repository, revision=path.revision, repo_type=path.repo_type, timeout=30).sha
        except Exception as error:  # The error for a broken connection depends on the library's version.
            reason = " ".join(str(error).split())
    log.warning("%s can't be pinned to a commit (%s), so the job may read newer rows.", path.repository, reason)
    return None
