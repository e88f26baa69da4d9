"""The steps that two tokenizer classes of `transformers` put around a unigram vocabulary.

Those classes keep only the pieces and SentencePiece's character map of a stored tokenizer, and take the rest from
tokenizer_config.json. So does this module, whether the vocabulary is from a SentencePiece file or a tokenizer.json.
"""

from typing import Any

from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers


def use_uncased_pipeline(backend: Tokenizer, settings: dict[str, Any]) -> None:
    """Apply ALBERT's steps, which by default drop capitals and accents."""
    steps: list[normalizers.Normalizer] = [normalizers.Replace("``", '"'), normalizers.Replace("''", '"')]
    if not settings.get("keep_accents"):
        steps += [normalizers.NFKD(), normalizers.StripAccents()]
    if settings.get("do_lower_case", True):
        steps.append(normalizers.Lowercase())
    backend.normalizer = normalizers.Sequence(steps + _character_map(backend))
    metaspace = pre_tokenizers.Metaspace(prepend_scheme="always" if settings.get("add_prefix_space", True) else "never")
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), metaspace])


def use_cased_pipeline(backend: Tokenizer, settings: dict[str, Any]) -> None:
    """Apply the steps of DeBERTa-v2 and v3, which by default keep capitals."""
    steps: list[normalizers.Normalizer] = [normalizers.Lowercase()] if settings.get("do_lower_case") else []
    strip = normalizers.Strip(left=False, right=True)
    if character_map := _character_map(backend):
        steps += [*character_map, strip, normalizers.Replace(Regex(" {2,}"), " ")]
    else:
        steps += [normalizers.Replace(Regex(r"\s{2,}|[\n\r\t]"), " "), normalizers.NFC(), strip]
    backend.normalizer = normalizers.Sequence(steps)
    punctuation = [pre_tokenizers.Punctuation("isolated")] if settings.get("split_by_punct") else []
    metaspace = pre_tokenizers.Metaspace(prepend_scheme="always" if settings.get("add_prefix_space", True) else "first")
    backend.pre_tokenizer = pre_tokenizers.Sequence([*punctuation, metaspace])


def _character_map(backend: Tokenizer) -> list[normalizers.Normalizer]:
    """Return SentencePiece's own normalization step, if the tokenizer has it."""
    stored = backend.normalizer
    steps = [stored[i] for i in range(len(stored))] if isinstance(stored, normalizers.Sequence) else [stored]
    return [step for step in steps if isinstance(step, normalizers.Precompiled)]
