"""Built-in tasks and mixtures by name. Most are in builtin.yaml; those whose names follow a pattern are made here."""

import copy
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

Declaration = dict[str, Any]  # The keys of a task or a mixture, as a recipe would write them.

_CIRCA_RELAXED_LABELS = {
    "Yes": "entailment",
    "No": "contradiction",
    "In the middle, neither yes nor no": "neutral",
    "Yes, subject to some conditions": "none",
    "NA": "none",
    "Other": "none",
}
_CIRCA_HEDGED = ("Probably yes / sometimes yes", "Probably no", "I am not sure how X will interpret Y's answer")
# A name such as "circa/strict/unmatched/7" takes at most one option from each group, and optionally a seed.
_CIRCA_OPTIONS = (("relaxed", "strict"), ("matched", "unmatched"), ("premise_only", "hypothesis_only"), ("explain",))
_CIRCA_STUDY_NAMES: dict[str, tuple[str, list[str] | None]] = {  # Li et al.'s (2021) tasks: their option and splits.
    "circa_v100_0_expln_nli": ("", None),
    "circa_v100_nli": ("explain", ["train"]),
    "circa_eval_v100_nli": ("explain", ["validation", "test"]),
    "circa_nli_baseline_premise_only": ("premise_only", None),
    "circa_nli_baseline_hypothesis_only": ("hypothesis_only", None),
}
_CIRCA_SPLIT_AND_SEED = r"((?:un)?matched)(\d{1,12})"


def find_task(name: str) -> Declaration | None:
    """Return a built-in task's declaration, with its `like` key resolved."""
    declared = _read_yaml()["tasks"].get(name) or _read_yaml()["registered"].get(name) or _task_from_pattern(name)
    if declared and "like" in declared:
        declared = (find_task(declared["like"]) or {}) | {
            key: value for key, value in declared.items() if key != "like"
        }
    return copy.deepcopy(declared)


def find_mixture(name: str) -> Declaration | None:
    """Return a built-in mixture's declaration. It always lists `tasks`, because an override may replace the rates."""
    mixtures = _read_yaml()["mixtures"]
    declared = copy.deepcopy(mixtures.get(name))
    if match := re.fullmatch(f"esnli_and_cos_e_to_circa_nli_(?:(relaxed|strict)_)?{_CIRCA_SPLIT_AND_SEED}", name):
        suffix = f"{match[1] or 'relaxed'}_{match[2]}{match[3]}"
        rates = {f"circa_v100_0_expln_nli_{suffix}": 20_560, f"circa_eval_v100_nli_{suffix}": 6853}
        declared = {"rates": mixtures["esnli_and_cos_e_to_circa_zero_shot"]["rates"] | rates}
    elif match := re.fullmatch(r"(esnli|cos_e)_([1-9]\d{0,5})_explanations", name):
        dataset = match[1]
        count = int(match[2])  # Only the first `count` training rows keep their explanations.
        rows, version = (549_367, "v010") if dataset == "esnli" else (9741, "v001")
        if count < rows:
            rates = {f"explanations_take{count}": count, f"labels_skip{count}": rows - count, "eval": rows}
            declared = {"rates": {f"{dataset}_{stem}_{version}": rate for stem, rate in rates.items()}}
    return {"tasks": list(declared.get("rates", ()))} | declared if declared else None


def task_names() -> list[str]:
    """Return the names of the tasks to list, with one for each of Circa's options."""
    circa_options = ("unmatched", "strict", "explain", "premise_only", "hypothesis_only")
    return ["circa", *(f"circa/{option}" for option in circa_options), *_read_yaml()["tasks"]]


def mixture_names() -> list[str]:
    """Return the names of the mixtures to list, with one example of each pattern."""
    examples = ["esnli_and_cos_e_to_circa_nli_relaxed_matched13", "esnli_100_explanations", "cos_e_100_explanations"]
    return [*_read_yaml()["mixtures"], *examples]


def all_names() -> list[str]:
    """Return all the task and mixture names that are worth suggesting for a misspelt one."""
    members = [member for name in mixture_names() for member in (find_mixture(name) or {})["tasks"]]
    circa = [f"{stem}_relaxed_{kind}13" for stem in _CIRCA_STUDY_NAMES for kind in ("matched", "unmatched")]
    return list(dict.fromkeys([*task_names(), *mixture_names(), *_read_yaml()["registered"], *members, *circa]))


@cache
def _read_yaml() -> dict[str, dict[str, Declaration]]:
    """Return the sections of builtin.yaml. Every value stays a string, as in a recipe."""
    return dict(YAML(typ="base").load(Path(__file__).with_suffix(".yaml")))


def _task_from_pattern(name: str) -> Declaration | None:
    if match := re.fullmatch(r"super_glue_(\w+)_v102|glue_(\w+)_v002", name):
        return find_task(f"superglue/{match[1]}" if match[1] else f"glue/{match[2]}")
    if match := re.fullmatch(r"(esnli|cos_e)_explanations_take(\d{1,6})_v0(?:10|01)", name):
        return {"like": match[1], "splits": ["train"], "take": match[2]}
    if match := re.fullmatch(r"(esnli|cos_e)_labels_skip(\d{1,6})_v0(?:10|01)", name):
        return {"like": f"{match[1]}/labels", "splits": ["train"], "skip": match[2]}
    if match := re.fullmatch(f"({'|'.join(_CIRCA_STUDY_NAMES)})_(relaxed|strict)_{_CIRCA_SPLIT_AND_SEED}", name):
        stem, labels, kind, seed = match.groups()
        option, splits = _CIRCA_STUDY_NAMES[stem]
        return _circa_task([labels, kind, option], seed) | ({"splits": splits} if splits else {})
    first, *options = name.split("/")
    seeds = [option for option in options if re.fullmatch("[0-9]{1,12}", option)]
    groups_used = sum(any(option in group for option in options) for group in (*_CIRCA_OPTIONS, seeds))
    if first == "circa" and groups_used == len(options):
        return _circa_task(options, seeds[0] if seeds else "13")
    return None


def _circa_task(options: Sequence[str], seed: str) -> Declaration:
    """Pose Circa as NLI. The question, as a statement, is the hypothesis, and the indirect answer is the premise."""
    prefix = "explain nli" if "explain" in options else "nli"
    context = " context: {context}" if "unmatched" in options else ""
    hypothesis = "." if "premise_only" in options else "{canquestion-X}"
    premise = "." if "hypothesis_only" in options else "{answer-Y}"
    metrics = {"accuracy": "accuracy", "f1_weighted": "f1_weighted"}
    if "explain" in options:
        metrics |= {"avg_explanation_length": "explanation_length", "explanation_share": "explanation_share"}
    return {
        "dataset": "circa/unmatched" if "unmatched" in options else "circa/matched",
        "split_seed": seed,
        "input": f"{prefix}{context} hypothesis: {hypothesis} premise: {premise}",
        "target": "{goldstandard1}" if "strict" in options else "{goldstandard2}",
        "labels": _CIRCA_RELAXED_LABELS | dict.fromkeys(_CIRCA_HEDGED if "strict" in options else (), "none"),
        "explains": "true",
        "target_length": "256",
        "metrics": metrics,
    }
