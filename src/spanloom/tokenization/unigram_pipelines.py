"""The steps that two tokenizer classes of `transformers` put around a unigram vocabulary.

Those classes keep only the pieces and SentencePiece's character map of a stored tokenizer, and take the rest from
tokenizer_config.json. So does this module, whether the vocabulary is from a SentencePiece file or a tokenizer.json.
"""

from typing import Any

from spanloom.tokenization.pipelines import Pipeline, Step, metaspace, replace, replace_regex, sequence, steps_of


def use_uncased_pipeline(pipeline: Pipeline, settings: dict[str, Any]) -> None:
    """Apply ALBERT's steps, which by default drop capitals and accents."""
    steps = [replace("``", '"'), replace("''", '"')]
    if not settings.get("keep_accents"):
        steps += [{"type": "NFKD"}, {"type": "StripAccents"}]
    if settings.get("do_lower_case", True):
        steps.append({"type": "Lowercase"})
    pipeline["normalizer"] = sequence("normalizer", steps + _character_map(pipeline))
    prepend_scheme = "always" if settings.get("add_prefix_space", True) else "never"
    pipeline["pre_tokenizer"] = sequence("pre_tokenizer", [{"type": "WhitespaceSplit"}, metaspace(prepend_scheme)])


def use_cased_pipeline(pipeline: Pipeline, settings: dict[str, Any]) -> None:
    """Apply the steps of DeBERTa-v2 and v3, which by default keep capitals."""
    steps: list[Step] = [{"type": "Lowercase"}] if settings.get("do_lower_case") else []
    strip = {"type": "Strip", "strip_left": False, "strip_right": True}
    if character_map := _character_map(pipeline):
        steps += [*character_map, strip, replace_regex(" {2,}", " ")]
    else:
        steps += [replace_regex(r"\s{2,}|[\n\r\t]", " "), {"type": "NFC"}, strip]
    pipeline["normalizer"] = sequence("normalizer", steps)
    punctuation = [{"type": "Punctuation", "behavior": "Isolated"}] if settings.get("split_by_punct") else []
    prepend_scheme = "always" if settings.get("add_prefix_space", True) else "first"
    pipeline["pre_tokenizer"] = sequence("pre_tokenizer", [*punctuation, metaspace(prepend_scheme)])


def _character_map(pipeline: Pipeline) -> list[Step]:
    """Return SentencePiece's own normalization step, if the tokenizer has it."""
    return [step for step in steps_of(pipeline, "normalizer") if step["type"] == "Precompiled"]
