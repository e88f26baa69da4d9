"""Poses a built-in task as an instruction, for a model such as Flan-T5 that does not know T5's prefixes."""

from collections.abc import Iterator
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

from ruamel.yaml import YAML

from spanloom.tasks.builtin import find_task
from spanloom.tasks.settings import TaskSettings

_CIRCA_WORDS = {"entailment": "yes", "contradiction": "no", "neutral": "neither yes nor no", "none": "it depends"}


class Instruction(NamedTuple):
    input: str
    label_words: dict[str, str]  # empty for a task without a closed set of labels


def with_instruction(task: TaskSettings) -> TaskSettings | None:
    """Return the task as an instruction, or None unless it has the input and the labels of a built-in task."""
    instruction = _instructions().get(str(task.input)) if task.dataset else None
    if not instruction or (instruction.label_words and instruction.label_words.keys() != {*task.label_names}):
        return None
    changes: dict[str, object] = {"input": instruction.input, "template": "instruction"}
    if instruction.label_words:
        changes["label_words"] = instruction.label_words | (task.label_words or {})
        if "scoring" not in task.model_fields_set:
            changes["scoring"] = "likelihood"
    return task.model_copy(update=changes)


def has_instruction(task: TaskSettings) -> bool:
    """Return whether the task's input is one of the instructions already, as in the stored recipe of an evaluation."""
    return any(task.input == instruction.input for instruction in _instructions().values())


@cache
def _instructions() -> dict[str, Instruction]:
    """Return the instructions by the template that each replaces, which all the names of a task share."""
    instructions = {}
    for name, keys in YAML(typ="base").load(Path(__file__).with_suffix(".yaml")).items():
        task = find_task(name) or {}
        words = dict(zip(task["labels"], keys["words"], strict=True)) if "words" in keys else {}
        instructions[str(task["input"])] = Instruction(keys["input"], words)
    return instructions | dict(_circa_instructions())


def _circa_instructions() -> Iterator[tuple[str, Instruction]]:
    listed_words = " ".join(f"- {word}" for word in _CIRCA_WORDS.values())
    for options in product(("matched", "unmatched"), ("", "premise_only", "hypothesis_only"), ("", "explain")):
        task = find_task("/".join(filter(None, ["circa", *options]))) or {}
        parts = ["{context}"] if "unmatched" in options else []
        parts += [] if "premise_only" in options else ['X asks: "{question-X}"']
        parts += [] if "hypothesis_only" in options else ['Y replies: "{answer-Y}"']
        parts.append(f"What does the reply of Y mean? OPTIONS: {listed_words}")
        yield task["input"], Instruction(" ".join(parts), _CIRCA_WORDS)
