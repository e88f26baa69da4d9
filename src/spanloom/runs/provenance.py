"""spanloom.json, which records in each checkpoint and export what the model was trained on and how to prompt it."""

from pathlib import Path

from pydantic import ValidationError

from spanloom.errors import InputError
from spanloom.settings import Positive, Settings
from spanloom.storage.files import write_json
from spanloom.storage.formats import FORMAT_HEADER, read_versioned
from spanloom.tasks.loading import PriorReading
from spanloom.tasks.prompt import Prompt

PROVENANCE_FILE = "spanloom.json"


class TrainedTask(Settings):
    prompt: Prompt
    labels: list[str]
    fills_gaps: bool  # whether the inputs contain sentinel tokens, in which case the outputs may too
    keeps_end_token: bool | None = None  # whether a </s> in a cell stays there; unset if version 0.1.0 began the run


class Provenance(Settings):
    base_model: str | None = None
    step: int = -1
    tasks: dict[str, TrainedTask] = {}  # noqa: RUF012  (Pydantic copies the default.)
    sequences: list[str] = []  # noqa: RUF012  (a hash of each corpus and its seed, to detect a repeated data order)
    temperature: Positive | None = None  # Dividing the logits by it gives calibrated probabilities.

    @classmethod
    def read(cls, folder: Path) -> "Provenance":
        """Read a model folder's provenance. It is empty for a model that Spanloom did not train."""
        if not (folder / PROVENANCE_FILE).is_file():
            return cls()
        document = read_versioned(folder / PROVENANCE_FILE)
        try:
            return cls.model_validate({key: document[key] for key in cls.model_fields if key in document})
        except ValidationError as error:
            raise InputError(f"{folder / PROVENANCE_FILE} is damaged: {error.errors()[0]['msg']}") from None

    @property
    def prior_readings(self) -> dict[str, PriorReading]:
        return {name: PriorReading(task.labels, not task.keeps_end_token) for name, task in self.tasks.items()}

    def write(self, folder: Path) -> None:
        unset = {name: {"keeps_end_token"} for name, task in self.tasks.items() if task.keeps_end_token is None}
        document = self.model_dump(exclude={"tasks": unset, "temperature": self.temperature is None})
        write_json(folder / PROVENANCE_FILE, FORMAT_HEADER | document)
