"""Tells an outage, after which the same command may work, from a request that will always be refused."""

from spanloom.errors import SpanloomError


class OutageError(SpanloomError):
    """A server is down or unreachable. It is no `InputError`, because a scheduler does not retry exit code 2."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.problem}. Run the same command again once it is back."


def is_transient_status(status: int) -> bool:
    return status in (408, 429) or status >= 500


def http_status(error: BaseException | None) -> int | None:
    """Return the HTTP status behind a client's error. Clients often raise another error from the one that has it."""
    while error is not None:
        response = getattr(error, "response", None)
        status = (
            getattr(response, "status_code", None) or getattr(error, "status", None) or getattr(error, "code", None)
        )
        if isinstance(status, int) and 400 <= status < 600:
            return status
        error = error.__cause__
    return None


def is_outage(error: BaseException) -> bool:
    """Return whether an fsspec client's error may pass. One that is not known to be permanent counts as passing."""
    if status := http_status(error):
        return is_transient_status(status)
    if isinstance(error, FileNotFoundError):  # fsspec's HTTP client raises this from a failure to connect, too.
        return isinstance(error.__cause__, OSError) or type(error.__cause__).__module__.startswith("aiohttp")
    return not isinstance(error, PermissionError | NotADirectoryError | IsADirectoryError)
