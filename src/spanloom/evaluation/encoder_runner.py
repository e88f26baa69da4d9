"""An encoder's predictions for any number of texts, in their order."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice, repeat

import numpy as np
import torch
from torch import Tensor

from spanloom.devices.hardware import Hardware
from spanloom.errors import InputError, SpanloomError
from spanloom.evaluation.batch_runner import BatchRunner, Dispatch, OnProgress
from spanloom.evaluation.generation import Seq2SeqRunner
from spanloom.models.architectures import architecture_of
from spanloom.models.config import Classifier
from spanloom.models.model import Model
from spanloom.tasks.encoder_inputs import encode_as_arrays, encode_for_encoder
from spanloom.tasks.encodings import WHOLE_TEXT, EncoderInput
from spanloom.tasks.examples import CLASSIFIER, MASKED_LM, Example, HeadTargets
from spanloom.tasks.outputs.base import Decoding, Logits, Prediction
from spanloom.tasks.outputs.labels import threshold_array
from spanloom.tasks.outputs.table import OUTPUT_TYPES
from spanloom.tasks.prompt import Prompt
from spanloom.tasks.template import Text
from spanloom.tokenization.tokenizer import Tokenizer
from spanloom.tokenization.word_cache import WordCache

_BATCH_TOKENS = 4096  # the same on every machine, so that batches depend on the data alone
_TEXTS_AT_ONCE = 4096
_CHARACTERS_AT_ONCE = 2**21  # of texts that are read in windows
_LOGITS_AT_ONCE = 2**25  # A classifier with very many classes gets fewer texts at once.
_MASK_CANDIDATES = 5


class EncoderRunner(BatchRunner):
    """Runs an encoder's heads on texts, in batches of similar length."""

    def classify(
        self,
        texts: Sequence[Text],
        prompt: Prompt,
        labels: Sequence[str] = (),
        on_progress: OnProgress = lambda _: None,
        top: int | None = None,
    ) -> tuple[list[Prediction], int]:
        """Return the classifier's predictions among `labels` (by default all), and how many texts were cut.

        With `top`, a prediction has the probabilities of only that many labels.
        """
        predictions = []
        truncated = 0
        for prediction, _, is_truncated in self.classify_each(texts, prompt, labels, on_progress, top):
            predictions.append(prediction)
            truncated += is_truncated
        return predictions, truncated

    def classify_each(
        self,
        texts: Sequence[Text],
        prompt: Prompt,
        labels: Sequence[str],
        on_progress: OnProgress,
        top: int | None = None,
    ) -> Iterator[tuple[Prediction, Logits | None, bool]]:
        """Yield each text's prediction, its logits [labels] if the head scores whole texts, and whether it was cut."""
        classifier = self.model.config.heads.classifier
        if classifier is None or classifier.kind != prompt.head:
            reason = f"Its head predicts {classifier.kind}" if classifier else "It has no classifier"
            raise InputError(f"This model can't predict {prompt.predicts}. {reason}; fine-tune it on the task first.")
        classes = label_classes(classifier, labels)
        columns = torch.tensor(list(classes.values()))
        thresholds = threshold_array(prompt.label_thresholds, list(classes))
        decoding = Decoding(list(classes), top, prompt.windows.combine or "mean", thresholds)
        reads_all = prompt.limits.method in ("windows", None)
        words = WordCache(self.tokenizer)
        done = 0
        texts_at_once = max(1, min(_TEXTS_AT_ONCE, _LOGITS_AT_ONCE // len(classifier.labels)))
        for chunk in _chunks(
            texts, texts_at_once, _CHARACTERS_AT_ONCE if prompt.limits.method == "windows" else math.inf
        ):
            encoded = encode_as_arrays(chunk, prompt, self.tokenizer, words)
            framed = encoded.by_text()
            inputs = [window for windows in framed for window in windows]
            on_inputs = partial(_report_texts, on_progress, done, len(chunk) / len(inputs))
            logits = iter(self.run_head(inputs, CLASSIFIER, on_inputs))
            for windows, encoding in zip(framed, encoded.encodings or repeat(WHOLE_TEXT), strict=False):
                text_logits = torch.cat(list(islice(logits, len(windows)))).index_select(1, columns).double().numpy()
                yield (
                    prompt.output.decode(text_logits, encoding, decoding),
                    decoding.whole_text(text_logits) if encoding is WHOLE_TEXT else None,
                    not reads_all and windows[0].length > prompt.input_length,
                )
            done += len(chunk)

    def fill_masks(
        self, texts: Sequence[str], prompt: Prompt, on_progress: OnProgress
    ) -> tuple[list[Prediction], list[bool]]:
        """Return the likeliest token for each [MASK], with the best few probabilities, and which texts were cut."""
        if not self.model.config.heads.masked_lm:
            raise InputError("This model has neither a classifier nor a masked-LM head. Fine-tune it first.")
        tokenizer = self.tokenizer
        masked_texts = [Text(text.replace("[MASK]", tokenizer.special_tokens["mask_token"])) for text in texts]
        inputs = [
            row._replace(positions=[index for index, id_ in enumerate(row.ids) if id_ == tokenizer.mask_id])
            for (row,) in encode_for_encoder(masked_texts, prompt, tokenizer)
        ]
        masked = [row for row in inputs if row.positions]
        results = iter(self.run_head(masked, MASKED_LM, on_progress))
        predictions = []
        for row in inputs:
            top = next(results).tolist() if row.positions else []
            masks = [[(tokenizer.decode([[id_]])[0], probability) for probability, id_ in mask] for mask in top]
            probabilities: dict[str, float] = {}
            for number, candidates in enumerate(masks, 1):
                for (
                    word,
                    probability,
                ) in candidates:  # Two tokens can spell one word, with and without a space before it.
                    key = f"{number}:{word}" if len(masks) > 1 else word
                    probabilities[key] = probabilities.get(key, 0) + probability
            predictions.append(Prediction(" ".join(candidates[0][0] for candidates in masks), probabilities))
        return predictions, [row.length > prompt.input_length for row in inputs]

    @torch.no_grad()
    def logits(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        """Return each head's logits [N, classes] for one batch, on the host."""
        batch, features = self.features(examples)
        logits = {name: self.model.head(name)(x).cpu() for name, x in features.items()}
        if self.hardware.is_static:  # Only batches of a fixed shape have padding among their targets.
            logits = {name: values[batch.targets[name].weights > 0] for name, values in logits.items()}
        if not all(np.isfinite(values.numpy()).all() for values in logits.values()):
            raise SpanloomError("The model's outputs are not finite. Its weights are broken.")
        return logits

    def run_head(
        self, inputs: Sequence[EncoderInput], head: str, on_progress: OnProgress = lambda _: None
    ) -> list[Tensor]:
        """Return, for each input, its rows of what `_run_batch` computes."""
        results: dict[int, Tensor] = {}
        batches = list(_batches([len(row.ids) for row in inputs], 0 if self.model.needs_single_rows else _BATCH_TOKENS))
        outputs = self.map_batches(partial(_run_batch, head=head), ([inputs[i] for i in batch] for batch in batches))
        for batch, output in zip(batches, outputs, strict=True):
            results |= zip(batch, output.split([len(inputs[i].positions) for i in batch]), strict=True)
            on_progress(len(results))
        return [results[i] for i in range(len(inputs))]


def _chunks(texts: Sequence[Text], max_texts: int, max_characters: float) -> Iterator[Sequence[Text]]:
    start = 0
    characters = 0
    for end, text in enumerate(texts, 1):
        characters += len(text.string)
        if end - start == max_texts or characters >= max_characters or end == len(texts):
            yield texts[start:end]
            start = end
            characters = 0


def _report_texts(on_progress: OnProgress, earlier_texts: int, texts_per_input: float, inputs_done: int) -> None:
    on_progress(earlier_texts + round(inputs_done * texts_per_input))


def _run_batch(runner: EncoderRunner, inputs: list[EncoderInput], head: str) -> Tensor:
    """Return logits [N, classes]; or, of the masked-LM head, the best (probability, id) pairs [N, candidates, 2]."""
    examples = []
    for row in inputs:
        positions = np.array(row.positions, np.int64)
        targets = {head: HeadTargets(positions, labels=np.zeros_like(positions))}
        examples.append(Example(np.array(row.ids), head_targets=targets, second_length=row.second_length))
    logits = runner.logits(examples)[head]
    if head != MASKED_LM:
        return logits
    probabilities = logits.softmax(1)[:, : runner.tokenizer.size]
    probabilities[:, runner.tokenizer.special_ids] = 0
    return torch.stack([column.double() for column in probabilities.topk(_MASK_CANDIDATES)], 2)


Runner = Seq2SeqRunner | EncoderRunner


def make_runner(model: Model, tokenizer: Tokenizer, hardware: Hardware, dispatch: Dispatch | None = None) -> Runner:
    runner_class = Seq2SeqRunner if architecture_of(model.config).generates else EncoderRunner
    return runner_class(model, tokenizer, hardware, dispatch)


def label_classes(classifier: Classifier, labels: Sequence[str]) -> dict[str, int]:
    """Return the class of each of `labels`. A hub model may spell them in another case, or only number them."""
    classes = {label: index for index, label in enumerate(classifier.labels)}
    if not labels or OUTPUT_TYPES[classifier.kind].fixed_outputs:
        return classes
    if classifier.is_unnamed and len(labels) == len(classes) and not classes.keys() >= {*labels}:
        return {label: index for index, label in enumerate(labels)}
    caseless = {label.casefold(): index for label, index in classes.items()}
    for label in labels:
        if label.casefold() not in caseless:
            known = ", ".join(classifier.labels[:12])
            raise InputError(
                f"The model has no label {label!r}. Its own are {known}; map the task's `labels` to those."
            )
    return {label: classes.get(label, caseless[label.casefold()]) for label in labels}


def _batches(lengths: list[int], tokens: int) -> Iterator[list[int]]:
    """Yield the indices of inputs of similar length, longest first."""
    ordered = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(ordered):
        size = max(1, tokens // lengths[ordered[start]])
        yield ordered[start : start + size]
        start += size
