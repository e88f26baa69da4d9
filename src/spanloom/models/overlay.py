"""Combines a base model's weights with what was trained on top of them: adapters, heads and other whole tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import Tensor

from spanloom.errors import InputError
from spanloom.models.builder import builder_for
from spanloom.models.config import Heads, ModelConfig, TargetScale
from spanloom.models.heads.number import unfold_scale
from spanloom.models.lora import LORA_A, LORA_B, is_adapter_tensor, merge
from spanloom.models.tensor_files import LazyTensors, matching_tensors

MAGNITUDE = ".lora_magnitude_vector"  # DoRA's norm for each row of the merged matrix (Liu et al., 2024)


@dataclass(frozen=True)
class Overlay:
    """The tensors of a checkpoint that holds only what trains, or of one of peft's adapters."""

    folder: Path  # for messages
    tensors: LazyTensors  # by Hugging Face name
    heads: Heads  # those that the tensors were trained with
    scale: Callable[[str, int], float]  # the factor of BA, given a module's name and its adapter's rank

    @property
    def adapters(self) -> LazyTensors:
        return {name: read for name, read in self.tensors.items() if is_adapter_tensor(name)}

    def apply(self, base: LazyTensors, config: ModelConfig, merged: bool = True) -> LazyTensors:
        """Return `base` with the overlay's whole tensors in place, and with its adapters added in if `merged`.

        A head that `config` defines differently is left as `base` has it.
        """
        builder = builder_for(config)
        stored = self.heads.classifier
        needs_unfolding = stored and stored.is_scale_folded and stored.unfolded() == config.heads.classifier
        heads = self.heads.model_copy(update={"classifier": config.heads.classifier}) if needs_unfolding else self.heads
        other_heads = tuple(f"heads.{head}." for head, wanted in config.heads if wanted != getattr(heads, head))
        tensors = dict(base)
        for path, expected in builder.build().named_parameters():
            name = builder.tensor_name(path)
            if path.startswith(other_heads):
                continue
            if name in self.tensors:
                tensors |= matching_tensors({name: expected}, {name: self.tensors[name]}, self.folder)
            module = name.removesuffix(".weight")
            if merged and module + LORA_A in self.tensors:
                tensors[name] = partial(self._merged, module, tensors[name])
            if stored and needs_unfolding and path.startswith("heads.classifier.output."):
                tensors[name] = partial(_unfolded, tensors[name], stored.target_scale or TargetScale())
        return tensors

    def _merged(self, module: str, read_weight: Callable[[], Tensor]) -> Tensor:
        weight = read_weight()
        lora_a = self.tensors[module + LORA_A]()
        lora_b = self.tensors[module + LORA_B]()
        rank = len(lora_a)
        if (lora_a.shape, lora_b.shape) != ((rank, weight.shape[-1]), (len(weight), rank)):
            shapes = f"{list(lora_a.shape)} and {list(lora_b.shape)}"
            raise InputError(
                f"{self.folder}: the adapter of {module} has the shapes {shapes}, which don't fit the base model's "
                f"{list(weight.shape)}. It was trained on another model."
            )
        weight = merge(weight, lora_a, lora_b, self.scale(module, rank))
        if read_magnitude := self.tensors.get(module + MAGNITUDE):
            weight *= (read_magnitude().float() / weight.norm(dim=1))[:, None]
        return weight


def _unfolded(read: Callable[[], Tensor], scale: TargetScale) -> Tensor:
    return unfold_scale(read(), scale)
