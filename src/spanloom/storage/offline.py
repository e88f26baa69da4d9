"""What SPANLOOM_OFFLINE and HF_HUB_OFFLINE mean for inputs."""

import os

from spanloom.errors import InputError


def is_switched_on(variable: str) -> bool:
    """Return whether an environment variable is set to a true value."""
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "on")


def is_offline() -> bool:
    """Return whether data must not be downloaded from the hub, or from a built-in data set's publisher."""
    return is_switched_on("SPANLOOM_OFFLINE") or is_switched_on("HF_HUB_OFFLINE")


def prefers_cache(url: str) -> bool:
    """Return whether a cached copy of `url` is used without asking for changes."""
    return _is_forbidden(url) or is_switched_on("HF_HUB_OFFLINE")


def require_fetchable(url: str) -> None:
    """Call this before contacting `url`. HF_HUB_OFFLINE allows that: `submit` sets it for jobs that use a bucket."""
    if _is_forbidden(url):
        raise InputError(f"{url} is not in the cache, and SPANLOOM_OFFLINE is set. Unset it to fetch this.")


def _is_forbidden(url: str) -> bool:
    return is_switched_on("SPANLOOM_OFFLINE") and not url.startswith("file://")
