"""The `hardware` section of a recipe. recipe/keys.yaml describes each key."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, field_validator

from spanloom.settings import Count, Free, NonNegative, Settings, T

# A value that is `auto` in a recipe and None in the code.
_READ_AUTO = BeforeValidator(lambda value: None if value == "auto" else value)
OrAuto = Annotated[T | None, _READ_AUTO, PlainSerializer(lambda value: "auto" if value is None else value)]


class HardwareSettings(Settings):
    device: Free[Literal["auto", "cpu", "cuda", "mps", "tpu"]] = "auto"
    devices: Free[Annotated[Count, Field(le=65_536)]] = 1  # Under torchrun or srun, their process count is used.
    precision: Free[Literal["auto", "fp32", "tf32", "bf16"]] = "auto"
    micro_batch_tokens: Free[OrAuto[Count]] = None
    compile: Free[OrAuto[bool]] = None
    shard: Free[OrAuto[bool]] = None  # whether to use FSDP2
    activation_checkpointing: Free[OrAuto[bool]] = None
    price_per_hour: Free[NonNegative | None] = None

    @field_validator("precision", mode="before")
    @classmethod
    def _reject_fp16(cls, precision: Any) -> Any:
        if precision in ("fp16", "float16", "half", "16"):
            raise ValueError(
                "fp16 is refused. The feed-forward outputs of a model that was trained in bfloat16 can overflow fp16's "
                "largest number, 65504, which makes the loss NaN whatever the loss scaling. Use auto, bf16 or fp32."
            )
        return precision
