"""Downloads model files from the Hugging Face hub into the hub's cache."""

from pathlib import Path

from spanloom.errors import InputError, SpanloomError


class HubModel:
    """One revision of a hub model, named `NAME` or `NAME@REVISION`, whose files are downloaded on demand."""

    def __init__(self, name: str) -> None:
        self.name, _, revision = name.partition("@")
        self.was_unreachable = False
        self._revision: str | None = revision or None
        self._is_pinned = False
        config = self.fetch("config.json")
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
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        cached = try_to_load_from_cache(self.name, file, revision=self._revision) if self._is_pinned else None
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        try:
            return Path(hf_hub_download(self.name, file, revision=self._revision))
        except errors.LocalEntryNotFoundError:
            if self._is_pinned:
                self.was_unreachable = True
                return None  # The caller may not need this file.
            reason = "it is not in the cache, and the hub can't be reached"
        except errors.EntryNotFoundError:
            return None
        except errors.GatedRepoError:
            reason = "it is gated: accept its terms on the hub, then run `hf auth login`"
        except errors.HFValidationError:
            reason = "that is not the name of a hub model"
        except errors.HfHubHTTPError as error:
            status = getattr(error.response, "status_code", None)
            reason = f"the hub answers {status}. Check the name; for a private model, run `hf auth login`"
        except Exception as error:  # The error for a broken connection depends on the library's version.
            raise SpanloomError(f"Downloading {self.name}/{file} failed ({error}). Run the command again.") from None
        raise InputError(f"The model {self.name!r} is not a local folder, and {reason}.")
