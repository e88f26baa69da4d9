"""Writes the model card, which is the README.md of an export."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import regex

from spanloom.exporters.addresses import hub_id, public_model_name, without_folder
from spanloom.exporters.check_results import ExportCheck
from spanloom.models.architectures import architecture_of
from spanloom.models.config import ModelConfig
from spanloom.models.heads.span import SpanHead
from spanloom.models.heads.table import CLASSIFIER_HEADS
from spanloom.recipe.document import Keys, map_strings
from spanloom.recipe.keys import find_key
from spanloom.recipe.loading import to_yaml
from spanloom.runs.provenance import Provenance
from spanloom.tasks.outputs.table import OUTPUT_TYPES
from spanloom.tasks.template import Template, Text
from spanloom.units import format_score

# Control characters, those that change the direction of the text after them, and halves of surrogate pairs.
_CONTROL = regex.compile(r"[\p{Cc}\p{Bidi_Control}\p{Cs}]")


class Usage(NamedTuple):
    """How to run an export with another library than transformers."""

    library: str  # as the hub names it
    introduction: str  # Markdown
    code: list[str]


def model_card(
    provenance: Provenance,
    scores: list[dict[str, Any]],
    config: ModelConfig,
    mask: str,
    recipe: dict[str, Any],
    usage: Usage | None = None,
) -> Iterator[str]:
    """Yield the card's lines. `mask` is the token that marks a gap, and `recipe` is empty if there was no run."""
    return map(_spell_controls, _lines(provenance, scores, config, mask, recipe, usage))


def check_section(check: ExportCheck) -> Iterator[str]:
    """Yield the lines that a card gains once its export has been checked."""
    header, *rows = check.table()
    yield from ["", "## Check", "", f"| {' | '.join(header)} |", "|---" * len(header) + "|"]
    for row in rows:
        yield _spell_controls(f"| {' | '.join(map(_escape, row))} |")
    yield from ["", check.summary()]


def _spell_controls(line: str) -> str:
    return str(_CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", line))


def _lines(
    provenance: Provenance,
    scores: list[dict[str, Any]],
    config: ModelConfig,
    mask: str,
    recipe: dict[str, Any],
    usage: Usage | None,
) -> Iterator[str]:
    family = architecture_of(config)
    library = "spanloom" if config.export_warning else "transformers"
    yield from ["---", f"library_name: {usage.library if usage else library}", f"tags: [{config.model_type}, spanloom]"]
    if base_model := hub_id(provenance.base_model or ""):
        yield f"base_model: {json.dumps(base_model)}"
    title = f"{family.name} for {_escape(', '.join(provenance.tasks))}" if provenance.tasks else family.name
    yield from ["---", "", f"# {title}", ""]
    is_trained = provenance.step >= 0
    if is_trained:
        start = _escape(public_model_name(provenance.base_model)) if provenance.base_model else "fresh weights"
        yield from [f"Trained with Spanloom from {start}, for {provenance.step:,} steps.", ""]
    example = Text(f"The {mask} is blue." if is_trained else "translate English to German: Good morning.")
    for name, task in reversed(provenance.tasks.items()):  # The first task is last, and supplies the code's example.
        template = Template(task.prompt.input)
        example = template.render({field: f"<{field}>" for field in template.fields})
        labels = f" Labels: {_escape(', '.join(task.labels))}." if task.labels else ""
        length = task.prompt.input_length
        yield f"- **{_escape(name)}** takes “{_escape(example.string)}”, in up to {length} tokens.{labels}"
    if scores:
        yield from ["", "| Task | Split | Metric | Score | 95% interval | Examples |", "|---|---|---|---|---|---|"]
    for score in scores:
        yield _score_row(score)
    notes = [f"{score['task']}, {score['split']}: {score['note']}." for score in scores if "note" in score]
    for note in dict.fromkeys(notes):
        yield from ["", _escape(note)]
    yield from _training_section(recipe)
    if usage:
        yield from ["", "## Use", "", usage.introduction, "", "```python", *usage.code, "```"]
        return
    if config.export_warning:
        yield from ["", config.export_warning]
        return
    if family.generates:
        code = _generation_snippet(example.string, bool(provenance.tasks))
    else:
        code = _pipeline_snippet(config, example, mask)
    yield from ["", "## Use", "", "```python", *code, "```"]
    if provenance.tasks:
        yield from ["", "`spanloom predict FOLDER FILE` fills in the template for each row of a table."]


def _score_row(score: dict[str, Any]) -> str:
    interval = "" if score["low"] is None else f"{format_score(score['low'])} to {format_score(score['high'])}"
    names = " | ".join(_escape(score[key]) for key in ("task", "split", "metric"))
    return f"| {names} | {format_score(score['value'])} | {interval} | {score['examples']:,} |"


def _training_section(recipe: dict[str, Any]) -> Iterator[str]:
    """List the training data, and the sections of the recipe that determine the weights."""
    sections = {name: value for name, value in recipe.items() if find_key([name]).resume != "free"}
    sections = map_strings(_hide_folder, sections)
    if not sections:
        return
    yield from ["", "## Training", ""]
    for name, task in sections.get("tasks", {}).items():
        if sources := [f"{key} {task[key]}" for key in ("dataset", "corpus", "train") if key in task]:
            yield f"- Data of {_escape(name)}: {_escape(', '.join(sources))}"
    # Unlike a fenced code block, an indented one can't be ended by the user's text.
    yield from ["", *(f"    {line}" for line in to_yaml(sections).splitlines())]


def _hide_folder(keys: Keys, text: str) -> str:
    """Remove the folder or bucket from a path, because the card is published."""
    return without_folder(text) if find_key(keys).path else text


def _generation_snippet(example: str, has_tasks: bool) -> list[str]:
    return [
        "from transformers import AutoModelForSeq2SeqLM, AutoTokenizer",
        "",
        'folder = "."  # the folder of this file',
        "tokenizer = AutoTokenizer.from_pretrained(folder)",
        "model = AutoModelForSeq2SeqLM.from_pretrained(folder)",
        f'inputs = tokenizer({example!r}, return_tensors="pt")',
        f"print(tokenizer.decode(model.generate(**inputs)[0], skip_special_tokens={has_tasks}))",
    ]


def _pipeline_snippet(config: ModelConfig, text: Text, mask: str) -> list[str]:
    call = f'pipeline("fill-mask", folder)({f"The sky is {mask}."!r})'
    if classifier := config.heads.classifier:
        head = CLASSIFIER_HEADS[classifier.kind]
        if issubclass(head, SpanHead):
            return head.example_code.splitlines()
        example: object = "<words>" if OUTPUT_TYPES[classifier.kind].per_word else text.string
        if text.second_start:
            example = {"text": text.string[: text.second_start - 1], "text_pair": text.string[text.second_start :]}
        call = f'pipeline("{head.pipeline}", folder)({example!r}{head.pipeline_arguments})'
    return ["from transformers import pipeline", "", 'folder = "."  # the folder of this file', f"print({call})"]


def _escape(text: str) -> str:
    """Put a user's text on one line, and escape everything in it that Markdown or HTML would interpret."""
    return re.sub(r"([\\`*_\[\]<>|#&~!$])", r"\\\1", " ".join(text.split()))
