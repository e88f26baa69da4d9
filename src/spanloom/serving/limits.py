"""What a server accepts, and the errors with which it refuses the rest."""

from dataclasses import asdict, dataclass

from spanloom.errors import InputError, SpanloomError

MAX_BODY_BYTES = 2_000_000  # These three are the defaults of text-embeddings-inference.
MAX_INPUTS = 32
MAX_QUEUE = 512
MAX_OUTPUT_TOKENS = 512
BODY_SECONDS = 30  # A client that stalls while it sends would otherwise keep its place in the queue.


@dataclass(frozen=True)
class ServerLimits:
    max_body_bytes: int = MAX_BODY_BYTES
    max_inputs: int = MAX_INPUTS  # in one request
    max_queue: int = MAX_QUEUE  # requests that are being read, are waiting or are running
    max_output_tokens: int | None = None  # None: MAX_OUTPUT_TOKENS, or the model's own length if that is more

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value is not None and value < 1:
                raise InputError(f"--{name.replace('_', '-')} must be at least 1.")


class RequestError(SpanloomError):
    """Ends one request with an HTTP status. `kind` is the `error_type` of the reply."""

    def __init__(self, status: int, kind: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.kind = kind
