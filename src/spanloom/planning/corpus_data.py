"""The examples of a pre-training task, which come from a tokenized corpus."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from spanloom.corpus.folder import Corpus
from spanloom.errors import InputError, SettingError
from spanloom.evaluation.generation_options import DEFAULT_GENERATION, GenerationOptions
from spanloom.evaluation.held_out import CorpusEvaluation
from spanloom.tasks.corpus_settings import CorpusSettings, SpanCorruptionSettings
from spanloom.tasks.masked_lm import MaskedLmExamples
from spanloom.tasks.seq2seq_lengths import with_tokenizer_lengths
from spanloom.tasks.span_corruption import SpanCorruptionExamples
from spanloom.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)
CorpusExamples = SpanCorruptionExamples | MaskedLmExamples


def open_corpus(name: str, settings: CorpusSettings) -> Corpus:
    try:
        return settings.open()
    except InputError as error:
        raise SettingError(f"tasks.{name}.corpus", str(error)) from None


@dataclass(frozen=True)
class CorpusData:
    """A pre-training task's examples, by split. `TaskData` is its counterpart for tasks that read tables."""

    name: str
    settings: CorpusSettings
    splits: Mapping[str, CorpusExamples]
    fingerprints: dict[str, str]  # by split

    @classmethod
    def open(cls, name: str, settings: CorpusSettings, wanted: Collection[str], tokenizer: Tokenizer) -> "CorpusData":
        """Open those of the `wanted` splits that have text. The corpus must have been made with `tokenizer`."""
        corpus = open_corpus(name, settings)
        if not tokenizer.is_compatible_with(corpus.tokenizer):
            raise SettingError(
                f"tasks.{name}.corpus",
                f"{corpus.folder} was made with another tokenizer than the model's, so its ids mean other words. Make "
                "it again with the model's as --tokenizer. A `preset` with no `tokenizer` uses the corpus's. If the "
                f"two differ only in how they treat case or accents, model.tokenizer={corpus.folder} works too.",
            )
        split_names = [split for split in settings.available_splits if split in wanted]
        splits: Mapping[str, CorpusExamples]
        if isinstance(settings, SpanCorruptionSettings):
            settings = with_tokenizer_lengths(settings, tokenizer)
            splits = _span_corruption_splits(f"tasks.{name}", settings, corpus, split_names)
        else:
            splits = {split: MaskedLmExamples(corpus, split, settings) for split in split_names}
        if "train" in splits and not len(splits["train"]):
            fraction = "" if settings.fraction == "1" else f"{settings.fraction} of "
            raise SettingError(f"tasks.{name}.corpus", f"{fraction}{corpus.folder} has no text to train on.")
        splits = {split: examples for split, examples in splits.items() if len(examples)}
        return cls(name, settings, splits, {split: corpus.fingerprint(split) for split in splits})

    @property
    def examples(self) -> CorpusExamples | None:
        return self.splits.get("train")

    def evaluation(
        self, split: str, limit: int | None, beams: int, generation: GenerationOptions = DEFAULT_GENERATION
    ) -> CorpusEvaluation:
        return CorpusEvaluation(self.name, split, self.settings, self.splits[split], self.fingerprints[split], limit)

    def check(self, tokenizer: Tokenizer) -> None:
        """Log the size of each split."""
        for split, data in self.splits.items():
            size = f"{data.num_tokens:,} tokens in {len(data):,} pieces of up to {data.raw_length}"
            outputs = "up to %d predictions" if isinstance(data, MaskedLmExamples) else "targets of up to %d"
            log.info(f"%s, %s: %s, which give inputs of up to %d and {outputs}.", self.name, split, size, *data.longest)


def _span_corruption_splits(
    key: str, settings: SpanCorruptionSettings, corpus: Corpus, split_names: list[str]
) -> dict[str, SpanCorruptionExamples]:
    sentinels = len(corpus.tokenizer.span_sentinel_ids)
    raw_length = settings.spans.raw_length(settings.input_length)
    spans = max(settings.spans.noise_counts(tokens)[1] for tokens in range(2, raw_length + 1))
    if spans > sentinels:
        problem = f"an example would have {spans} spans, and the vocabulary has {sentinels} sentinels."
        advice = "Lower input_length or noise_density, or raise mean_span_length."
        raise SettingError(f"{key}.input_length", f"{problem} {advice}")
    splits = {split: SpanCorruptionExamples(corpus, split, settings) for split in split_names}
    needed = max((examples.longest[1] for examples in splits.values()), default=2)
    if settings.target_length and settings.target_length < needed:
        raise SettingError(f"{key}.target_length", f"these settings need {needed}. Omit the key to have it derived.")
    return splits
