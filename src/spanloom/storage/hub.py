"""Downloads model files from the Hugging Face hub into the hub's cache."""

from contextlib import suppress
from pathlib import Path

from spanloom.errors import InputError
from spanloom.storage.outages import OutageError, http_status, is_transient_status


class HubModel:
    """One revision of a hub model, named `NAME` or `NAME@REVISION`, whose files are downloaded on demand."""

    def __init__(self, name: str) -> None:
        self.name, _, revision = name.partition("@")
        self.was_unreachable = False
        self._revision: str | None = revision or None
        self._is_pinned = False
        config = self._fetch_config()
        if config is None:
            raise InputError(f"The hub's {name!r} has no config.json, so it is not a model that Spanloom can read.")
        self.folder = config.parent
        # Pinning the commit keeps all files at one revision, and needs no connection for those that are cached.
        self._revision = self.folder.name  # The cache names the folder after the commit.
        self._is_pinned = True

    @property
    def pinned_name(self) -> str:
        return f"{self.name}@{self._revision}"

    def fetch(self, file: str) -> Path | None:
        """Download a file unless it is cached, and return its path. Return None if the model has no such file."""
        from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

        cached = try_to_load_from_cache(self.name, file, revision=self._revision) if self._is_pinned else None
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        try:
            return Path(hf_hub_download(self.name, file, revision=self._revision))
        except errors.LocalEntryNotFoundError as error:  # The library raises this for most refusals, too.
            status = http_status(error)
            if self._is_pinned and not (status and is_transient_status(status)):
                self.was_unreachable |= not status
                return None  # The caller may not need this file.
            if status:
                reason = self._refusal_reason_or_raise(status)
            elif constants.HF_HUB_OFFLINE:
                reason = "it is not in the cache, and the hub can't be reached while HF_HUB_OFFLINE is set"
            else:
                problem = f"The model {self.name!r} is not a local folder or in the cache, and the hub can't be reached"
                raise OutageError(problem) from None
        except errors.EntryNotFoundError:
            return None
        except errors.GatedRepoError:
            reason = "it is gated: accept its terms on the hub, then run `hf auth login`"
        except errors.HFValidationError:
            reason = "that is not the name of a hub model"
        except Exception as error:  # The error for a broken connection depends on the library's version.
            if not (status := http_status(error)):
                raise OutageError(f"Downloading {self.name}/{file} from the hub failed ({error})") from None
            reason = self._refusal_reason_or_raise(status)
        raise InputError(f"The model {self.name!r} is not a local folder, and {reason}.")

    def _fetch_config(self) -> Path | None:
        """Fetch a model's config, or an adapter's. A cached adapter's comes first, so that it loads offline."""
        from huggingface_hub import try_to_load_from_cache

        files = ["config.json", "adapter_config.json"]
        with suppress(ValueError):  # `fetch` reports a name that is not valid.
            if isinstance(try_to_load_from_cache(self.name, files[1], revision=self._revision), str):
                files.reverse()
        try:
            return self.fetch(files[0]) or self.fetch(files[1])
        except InputError:  # A mirror may answer for a missing file as it does for a missing model.
            if config := self.fetch(files[1]):
                return config
            raise

    def require_reached(self, missing: str) -> None:
        """Raise if the files that `missing` describes may be missing only because the hub could not be asked."""
        from huggingface_hub import constants

        if self.was_unreachable:
            problem = f"The cache lacks the {missing} of {self.name}, and the hub can't be reached"
            raise (
                InputError(f"{problem} while HF_HUB_OFFLINE is set.")
                if constants.HF_HUB_OFFLINE
                else OutageError(problem)
            )

    def _refusal_reason_or_raise(self, status: int) -> str:
        if is_transient_status(status):
            raise OutageError(f"The model {self.name!r} can't be downloaded: the hub answers {status}") from None
        return (
            f"the hub does not offer it (it answers {status}). Check the name; for a private model, run `hf auth login`"
        )
