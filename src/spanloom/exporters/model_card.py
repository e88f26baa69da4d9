"""The README of an export."""

import json
import re
from collections.abc import Iterator
from typing import Any

from spanloom.models.architectures import architecture_of
from spanloom.models.config import ModelConfig
from spanloom.models.heads.table import CLASSIFIER_HEADS
from spanloom.recipe.loading import to_yaml
from spanloom.runs.provenance import Provenance
from spanloom.storage.stores import is_url
from spanloom.tasks.outputs.table import OUTPUT_TYPES
from spanloom.tasks.template import Template, Text

_DECIDING = ("model", "tokenizer", "seed", "tasks", "mixtures", "train", "skips")
_PLACES = ("from", "tokenizer", "corpus", "train", "validation", "test", "metrics")


def model_card(
    provenance: Provenance, scores: list[dict[str, Any]], config: ModelConfig, mask: str, recipe: dict[str, Any]
) -> Iterator[str]:
    family = architecture_of(config)
    library = "spanloom" if config.export_warning else "transformers"
    yield from ["---", f"library_name: {library}", f"tags: [{config.model_type}, spanloom]"]
    if provenance.base_model and "/" in provenance.base_model:
        yield f"base_model: {json.dumps(provenance.base_model.partition('@')[0])}"
    yield from [
        "---",
        "",
        f"# {family.name}{' for ' if provenance.tasks else ''}{_text(', '.join(provenance.tasks))}",
        "",
    ]
    if provenance.step >= 0:
        start = _text(provenance.base_model) if provenance.base_model else "fresh weights"
        yield from [f"Trained with Spanloom from {start}, for {provenance.step:,} steps.", ""]
    example = "The <extra_id_0> is blue." if provenance.step >= 0 else "translate English to German: Good morning."
    text = Text(example)
    for name, task in reversed(provenance.tasks.items()):
        template = Template(task.prompt.input)
        text = template.render({field: f"<{field}>" for field in template.fields})
        example = text.string
        labels = f" Labels: {_text(', '.join(task.labels))}." if task.labels else ""
        yield f"- **{_text(name)}** takes “{_text(example)}”, in up to {task.prompt.input_length} tokens.{labels}"
    if scores:
        yield from ["", "| Task | Split | Metric | Score | 95% interval | Examples |", "|---|---|---|---|---|---|"]
    for score in scores:
        names = " | ".join(_text(score[key]) for key in ("task", "split", "metric"))
        yield f"| {names} | {score['value']:.2f} | {score['low']:.2f} to {score['high']:.2f} | {score['examples']:,} |"
    for note in dict.fromkeys(f"{s['task']}, {s['split']}: {s['note']}." for s in scores if "note" in s):
        yield from ["", _text(note)]
    yield from _of_training(recipe)
    if config.export_warning:
        yield from ["", config.export_warning]
        return
    code = (
        _generation_snippet(example, bool(provenance.tasks))
        if family.generates
        else _pipeline_snippet(config, text, mask)
    )
    yield from ["", "## Use", "", "```python", *code, "```"]
    if provenance.tasks:
        yield from ["", "`spanloom predict FOLDER FILE` fills in the template for each row of a table."]


def _of_training(recipe: dict[str, Any]) -> Iterator[str]:
    """The data, and the sections that decide the weights."""
    if not (recipe := {key: _shareable(own) for key, own in recipe.items() if key in _DECIDING}):
        return
    yield from ["", "## Training", ""]
    for name, task in recipe.get("tasks", {}).items():
        sources = [f"{key} {task[key]}" for key in ("dataset", "corpus", "train") if key in task]
        yield from [f"- Data of {_text(name)}: {_text(', '.join(sources))}"] * bool(sources)
    yield from ["", *(f"    {line}" for line in to_yaml(recipe).splitlines())]  # No text can end an indented block.


def _shareable(value: Any, is_place: bool = False) -> Any:
    """A card is published, so it names a file without its folder or its bucket."""
    if isinstance(value, dict):
        return {key: _shareable(own, is_place or key in _PLACES) for key, own in value.items()}
    if isinstance(value, list):
        return [_shareable(own, is_place) for own in value]
    is_private = is_place and isinstance(value, str) and (value.startswith("/") or is_url(value))
    return value.rstrip("/").rpartition("/")[2] if is_private and not value.startswith("hf://") else value


def _generation_snippet(example: str, has_tasks: bool) -> list[str]:
    return [
        "from transformers import AutoModelForSeq2SeqLM, AutoTokenizer",
        "",
        'folder = "."  # where this file lies',
        "tokenizer = AutoTokenizer.from_pretrained(folder)",
        "model = AutoModelForSeq2SeqLM.from_pretrained(folder)",
        f'inputs = tokenizer({example!r}, return_tensors="pt")',
        f"print(tokenizer.decode(model.generate(**inputs)[0], skip_special_tokens={has_tasks}))",
    ]


def _pipeline_snippet(config: ModelConfig, text: Text, mask: str) -> list[str]:
    call = f'pipeline("fill-mask", folder)({f"The sky is {mask}."!r})'
    if classifier := config.heads.classifier:
        head = CLASSIFIER_HEADS[classifier.kind]
        example: object = "<words>" if OUTPUT_TYPES[classifier.kind].per_word else text.string
        if text.second_start:
            example = {"text": text.string[: text.second_start - 1], "text_pair": text.string[text.second_start :]}
        call = f'pipeline("{head.pipeline}", folder)({example!r}{head.pipeline_arguments})'
    return [
        "from transformers import pipeline",
        "",
        'folder = "."  # where this file lies',
        f"print({call})",
    ]


def _text(text: str) -> str:
    """Users' text, with no meaning left in it for Markdown or HTML."""
    return re.sub(r"([\\`*_\[\]<>|#&~!$])", r"\\\1", " ".join(text.split()))
