"""A sweep's folder: a run for each member, and sweep.json, which lists them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict

from spanloom.errors import InputError
from spanloom.runs.folder import RunFolder, require_unused
from spanloom.storage.files import expand_user, write_json
from spanloom.storage.formats import STAMP, read_versioned, versioned
from spanloom.storage.stores import Bucket, is_url, joined

SWEEP = "sweep.json"
VARIANT = "variant"  # among a member's values


class Listed(TypedDict):
    name: str
    values: dict[str, str]  # of each swept key
    recipe: dict[str, Any]  # with variables filled in and paths absolute
    after: str | None


class SweepFolder:
    def __init__(self, address: object) -> None:
        self.store = Bucket(str(address)) if is_url(address) else None
        self.path = expand_user(str(address))
        self.address = self.store.url if self.store else str(self.path)
        self._writing = threading.Lock()

    def place(self, name: str) -> str:
        """Of a member, from anywhere."""
        return joined(self.address, name) if self.store else str(self.path.absolute() / name)

    def members(self) -> list[Listed]:
        """Empty if this is no sweep."""
        if self.store:
            document = self.store.read(SWEEP)
            document = document and versioned(document, self.place(SWEEP))
        else:
            document = read_versioned(self.path / SWEEP) if (self.path / SWEEP).is_file() else {}
        members: list[Listed] = document.get("members", [])
        if any(Path(own["name"]).name != own["name"] or own["name"].startswith(".") for own in members):
            raise InputError(f"{self.place(SWEEP)} names a member outside its folder.")
        return members

    def results_of(self, name: str) -> dict[str, Any] | None:
        """Only a member that has finished has any."""
        return self.store.read(f"{name}/results.json") if self.store else RunFolder(self.path / name).read_results()

    def require_usable(self) -> None:
        if self.members():
            return
        if not self.store:
            require_unused(self.path)
        elif self.store.listing():
            raise InputError(f"{self.address} already holds other files. Choose a new --out.")

    def add(self, members: list[Listed]) -> None:
        """Those of earlier commands stay listed."""
        with self._writing:
            before = self.members()
            listed = list({own["name"]: own for own in (*before, *members)}.values())
            if listed != before:
                document = STAMP | {"members": listed}
                self.store.write(SWEEP, document) if self.store else write_json(self.path / SWEEP, document)

    @contextmanager
    def relisted(self, member: Listed) -> Iterator[None]:
        """A recipe that the member's run refuses must not displace the one that it can go on with."""
        before = [own for own in self.members() if own["name"] == member["name"]]
        self.add([member])
        try:
            yield
        except InputError:
            self.add(before)
            raise
