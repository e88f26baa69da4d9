"""A sweep's folder, local or remote. It holds one run for each member, and sweep.json, which lists the members."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict

from spanloom.errors import InputError
from spanloom.runs.folder import RunFolder, require_unused
from spanloom.storage.files import expand_user, write_json
from spanloom.storage.formats import FORMAT_HEADER, check_format, read_versioned
from spanloom.storage.stores import Bucket, is_url, join_address

SWEEP_FILE = "sweep.json"
VARIANT = "variant"  # the key in a member's `values` that names its variant of the recipe


class MemberEntry(TypedDict):
    name: str
    values: dict[str, str]  # the member's value for each swept key
    recipe: dict[str, Any]  # with variables filled in and paths absolute
    after: str | None  # the name of a member that must finish first


class SweepFolder:
    def __init__(self, address: object) -> None:
        self.store = Bucket(str(address)) if is_url(address) else None
        self.path = expand_user(str(address))
        self.address = self.store.url if self.store else str(self.path)
        self._write_lock = threading.Lock()

    def address_of(self, name: str) -> str:
        """Return the URL or absolute path of `name` within the sweep's folder."""
        return join_address(self.address, name) if self.store else str(self.path.absolute() / name)

    def members(self) -> list[MemberEntry]:
        """List the members. A folder that is not a sweep has none."""
        if self.store:
            document = self.store.read_json(SWEEP_FILE)
            document = document and check_format(document, self.address_of(SWEEP_FILE))
        else:
            advice = "Delete it. Each member's folder is a run, which `run`, `export` and `compare` then accept."
            document = read_versioned(self.path / SWEEP_FILE, advice) if (self.path / SWEEP_FILE).is_file() else {}
        members: list[MemberEntry] = document.get("members", [])
        if any(Path(member["name"]).name != member["name"] or member["name"].startswith(".") for member in members):
            raise InputError(f"{self.address_of(SWEEP_FILE)} names a member outside its folder.")
        return members

    def results_of(self, name: str) -> dict[str, Any] | None:
        """Return a member's results, which exist only once it has finished."""
        return (
            self.store.read_json(f"{name}/results.json") if self.store else RunFolder(self.path / name).read_results()
        )

    def require_usable(self) -> None:
        """Raise unless the folder is new, empty or already a sweep."""
        if self.members():
            return
        if not self.store:
            require_unused(self.path)
        elif self.store.listing():
            raise InputError(f"{self.address} already holds other files. Choose a new --out.")

    def add(self, members: list[MemberEntry]) -> None:
        """Add or replace these members in sweep.json, and keep those that earlier commands listed."""
        with self._write_lock:
            before = self.members()
            merged = list({member["name"]: member for member in before + members}.values())
            if merged == before:
                return
            if self.store:
                self.store.write_json(SWEEP_FILE, FORMAT_HEADER | {"members": merged})
            else:
                write_json(self.path / SWEEP_FILE, FORMAT_HEADER | {"members": merged})

    @contextmanager
    def replace_member(self, member: MemberEntry) -> Iterator[None]:
        """Replace a member's entry. If its run rejects the new recipe, restore the old one, which it can resume."""
        before = [entry for entry in self.members() if entry["name"] == member["name"]]
        self.add([member])
        try:
            yield
        except InputError:
            self.add(before)
            raise
