"""The recipe's `model.lora` and `model.freeze`, which decide what trains. Nothing here imports torch."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from spanloom.settings import INTEGER, Guarded, Key, Natural, Positive, Probability, Settings, invalid_key

ALL_TARGETS = "all"
_DEFAULT_RANK = 8
_FIXED = Key(resume="fixed")


class LoraSettings(Settings):
    """Low-rank adapters (Hu et al., 2021): y = Wx + alpha / rank * BA dropout(x), where only A and B train."""

    rank: Annotated[int, Field(ge=1, le=2**12), INTEGER, _FIXED]
    alpha: Annotated[Positive, _FIXED] = 16.0
    dropout: Guarded[Probability] = 0.0
    targets: Annotated[list[str], Field(min_length=1), _FIXED] = [ALL_TARGETS]  # noqa: RUF012  (Pydantic copies it.)

    @model_validator(mode="before")
    @classmethod
    def _expand_number(cls, values: Any) -> Any:
        """The rank is filled in here. A field's default would make a run without LoRA look as if it had that rank."""
        if isinstance(values, cls):
            return values
        if str(values).lower() == "true":
            values = {}
        return {"rank": _DEFAULT_RANK} | values if isinstance(values, dict) else {"rank": values}

    @field_validator("targets", mode="before")
    @classmethod
    def _as_list(cls, targets: Any) -> Any:
        return [targets] if isinstance(targets, str) else targets

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class FreezeSettings(Settings):
    embeddings: Annotated[bool | None, _FIXED] = None  # None: frozen if any layer is, or under LoRA
    layers: Annotated[Natural | Literal["body"] | None, _FIXED] = None  # the lowest ones, or all below the heads

    @model_validator(mode="before")
    @classmethod
    def _expand_layers(cls, values: Any) -> Any:
        values = values if isinstance(values, dict | cls) else {"layers": values}
        layers = dict(values).get("layers")
        if layers not in (None, "body") and not str(layers).isdecimal():
            raise ValueError(f"write `body`, a number of layers or {{embeddings: true}}; this is {layers!r}.")
        return values

    @model_validator(mode="after")
    def _check_body(self) -> Self:
        if self.body and self.embeddings is False:
            raise invalid_key("embeddings", "they are part of the body. To train them, freeze a number of layers.")
        return self

    @property
    def body(self) -> bool:
        return self.layers == "body"


class Tuning(Settings):
    """Which weights train. By default, all do."""

    lora: LoraSettings | None = None
    freeze: FreezeSettings = FreezeSettings()

    @property
    def is_partial(self) -> bool:
        """Whether any weight is frozen."""
        return bool(self.lora or self.freeze.layers or self.freezes_embeddings)

    @property
    def freezes_embeddings(self) -> bool:
        if self.freeze.embeddings is not None:
            return self.freeze.embeddings
        return bool(self.lora or self.freeze.layers)

    def for_any_depth(self) -> "Tuning":
        """Return the settings without those that name layers, for timing a model that has fewer."""
        lora = self.lora and self.lora.model_copy(update={"targets": [ALL_TARGETS]})
        freeze = self.freeze if self.freeze.body else FreezeSettings(embeddings=self.freezes_embeddings)
        return Tuning(lora=lora, freeze=freeze)
