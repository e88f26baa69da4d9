"""tuning.json, which marks a folder that holds only the weights that trained, and pins the model that has the rest."""

from pathlib import Path

from pydantic import ValidationError

from spanloom.errors import InputError
from spanloom.models.config import Heads
from spanloom.models.tuning_settings import LoraSettings
from spanloom.settings import Settings, first_validation_error
from spanloom.storage.files import write_json
from spanloom.storage.formats import FORMAT_HEADER, read_versioned

TUNING_FILE = "tuning.json"


class BasePin(Settings):
    """Where a base model is, and which weights it must have."""

    model: str  # a hub name, a folder or a URL
    revision: str | None = None  # the commit, for a hub model
    checkpoint: int | None = None  # the step, for a run
    sha256: str | None = None  # the fingerprint of its weights. peft records none.

    @property
    def name(self) -> str:
        return f"{self.model}@{self.revision}" if self.revision else self.model


class TuningRecord(Settings):
    base: BasePin | None  # None: the frozen weights were drawn at random, so the folder holds them too
    heads: Heads
    lora: LoraSettings | None

    @classmethod
    def read(cls, folder: Path) -> "TuningRecord | None":
        if not (folder / TUNING_FILE).is_file():
            return None
        document = read_versioned(folder / TUNING_FILE)
        try:
            return cls.model_validate({key: document[key] for key in cls.model_fields if key in document})
        except ValidationError as error:
            raise InputError(f"{folder / TUNING_FILE} is damaged: {first_validation_error(error)}") from None

    def write(self, folder: Path) -> None:
        write_json(folder / TUNING_FILE, FORMAT_HEADER | self.model_dump(mode="json"))
