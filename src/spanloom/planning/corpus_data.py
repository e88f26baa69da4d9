"""A task on a corpus, checked against one tokenizer."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from spanloom.corpus.folder import Corpus
from spanloom.errors import InputError, SettingError
from spanloom.evaluation.held_out import CorpusEvaluation
from spanloom.tasks.corpus_settings import CorpusSettings, SpanCorruptionSettings
from spanloom.tasks.masked_lm import MaskedLmExamples
from spanloom.tasks.span_corruption import SpanCorruptionExamples
from spanloom.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def open_corpus(name: str, settings: CorpusSettings) -> Corpus:
    try:
        return settings.open()
    except InputError as error:
        raise SettingError(f"tasks.{name}.corpus", str(error)) from None


@dataclass(frozen=True)
class CorpusData:
    name: str
    settings: CorpusSettings
    splits: Mapping[str, SpanCorruptionExamples | MaskedLmExamples]
    fingerprints: dict[str, str]

    @classmethod
    def open(cls, name: str, settings: CorpusSettings, wanted: Collection[str], tokenizer: Tokenizer) -> "CorpusData":
        corpus, key = open_corpus(name, settings), f"tasks.{name}"
        if not tokenizer.is_compatible_with(corpus.tokenizer):
            raise SettingError(
                f"{key}.corpus",
                f"{corpus.folder} was made with another tokenizer than the model's, so its ids mean other words. Make "
                "it again with the model's as --tokenizer. A `preset` with no `tokenizer` takes the corpus's.",
            )
        names = [split for split in settings.available_splits if split in wanted]
        splits: Mapping[str, SpanCorruptionExamples | MaskedLmExamples]
        if isinstance(settings, SpanCorruptionSettings):
            splits = _corrupted(key, settings, corpus, names)
        else:
            splits = {split: MaskedLmExamples(corpus, split, settings) for split in names}
        if "train" in splits and not len(splits["train"]):
            part = "" if settings.fraction == "1" else f"{settings.fraction} of "
            raise SettingError(f"{key}.corpus", f"{part}{corpus.folder} has no text to train on.")
        splits = {split: own for split, own in splits.items() if len(own)}
        return cls(name, settings, splits, {split: corpus.fingerprint(split) for split in splits})

    @property
    def examples(self) -> SpanCorruptionExamples | MaskedLmExamples | None:
        return self.splits.get("train")

    def evaluation(self, split: str, limit: int | None, beams: int) -> CorpusEvaluation:
        return CorpusEvaluation(self.name, split, self.settings, self.splits[split], self.fingerprints[split], limit)

    def check(self, tokenizer: Tokenizer) -> None:
        for split, own in self.splits.items():
            outputs = "targets of up to %d" if isinstance(own, SpanCorruptionExamples) else "up to %d predictions"
            log.info(
                f"%s, %s: %s tokens in %s pieces of up to %d, which give inputs of up to %d and {outputs}.",
                *(self.name, split, f"{own.num_tokens:,}", f"{len(own):,}", own.raw_length, *own.longest),
            )


def _corrupted(
    key: str, settings: SpanCorruptionSettings, corpus: Corpus, names: list[str]
) -> dict[str, SpanCorruptionExamples]:
    tokenizer = corpus.tokenizer
    raw_length = settings.spans.raw_length(settings.input_length)
    spans = max(settings.spans.noise_counts(tokens)[1] for tokens in range(2, raw_length + 1))
    if spans > len(tokenizer.sentinel_ids):
        raise SettingError(
            f"{key}.input_length",
            f"an example would have {spans} spans, and the vocabulary has {len(tokenizer.sentinel_ids)} sentinels. "
            "Lower input_length or noise_density, or raise mean_span_length.",
        )
    splits = {split: SpanCorruptionExamples(corpus, split, settings) for split in names}
    needed = max((own.longest[1] for own in splits.values()), default=2)
    if (settings.target_length or needed) < needed:
        raise SettingError(f"{key}.target_length", f"these settings need {needed}. Leave it out, and it is derived.")
    return splits
