"""What an encoder says of any number of texts, in their order."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spanloom.batching.batch import EncoderBatch
from spanloom.batching.packed import fixed_batch
from spanloom.batching.ragged import ragged_encoder_batch
from spanloom.devices.hardware import Hardware
from spanloom.errors import InputError, SpanloomError
from spanloom.evaluation.batch_runner import BatchRunner, Dispatch
from spanloom.evaluation.generation import Generator, likeliest
from spanloom.metrics.label_sets import listed
from spanloom.models.bert import Bert
from spanloom.models.bert_config import Classifier
from spanloom.models.weights import Model
from spanloom.tasks.encoder_inputs import EncoderInput, frame
from spanloom.tasks.examples import CLASSIFIER, MASKED_LM, Example, HeadTargets
from spanloom.tasks.settings import Prompt
from spanloom.tasks.template import Text
from spanloom.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)
_TOKENS_AT_ONCE = 4096  # the same on every machine, so that batches depend on the data alone
_TEXTS_AT_ONCE = 4096
_CANDIDATES = 5

Answer = dict[str, Any]  # `output`; `probabilities` if it has any; and whether its input was `cut`
OnProgress = Callable[[int], None]


class EncoderRunner(BatchRunner[Bert]):
    def answers(
        self,
        texts: Sequence[Text],
        prompt: Prompt,
        labels: Sequence[str] = (),
        on_progress: OnProgress = lambda done: None,
    ) -> list[Answer]:
        """By the classifier, among `labels`; by default among all of its own."""
        classifier = self.model.config.heads.classifier
        if classifier is None or classifier.kind != prompt.predicts:
            has = f"Its head predicts {classifier.kind}" if classifier else "It has no classifier"
            raise InputError(f"This model can't predict {prompt.predicts}. {has}; fine-tune it on the task first.")
        classes, answers = classes_of(classifier, labels), list[Answer]()
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            framed = frame(texts[start : start + _TEXTS_AT_ONCE], prompt, self.tokenizer)
            windows = [own for row in framed for own in row]
            logits = iter(self._each(windows, CLASSIFIER, lambda n: on_progress(min(len(texts), len(answers) + n))))
            for row in framed:
                own = torch.cat(list(islice(logits, len(row))))[:, list(classes.values())].double()
                is_cut = classifier.kind != "tags" and row[0].length > prompt.input_length
                answers.append(_answer(classifier.kind, own, list(classes)) | {"cut": is_cut})
        return answers

    def fills(self, texts: Sequence[str], prompt: Prompt, on_progress: OnProgress = lambda done: None) -> list[Answer]:
        """The likeliest token for each [MASK], and the probabilities of the first few."""
        if not self.model.config.heads.masked_lm:
            raise InputError("This model has neither a classifier nor a masked-LM head. Fine-tune it first.")
        tokenizer, mask = self.tokenizer, self.tokenizer.special_tokens["mask_token"]
        rows = [own[0] for own in frame([Text(text.replace("[MASK]", mask)) for text in texts], prompt, tokenizer)]
        rows = [
            own._replace(positions=[at for at, id_ in enumerate(own.ids) if id_ == tokenizer.mask_id]) for own in rows
        ]
        if lacking := sum(not own.positions for own in rows):
            where = f"in its first {prompt.input_length} tokens"
            if lacking == len(rows):
                raise InputError(f"This model has no classifier, so it fills in [MASK], and no input has one {where}.")
            log.warning(
                "%s of %s inputs have no [MASK] %s.", f"{lacking:,}", f"{len(rows):,}", where.replace("its", "their")
            )

        answers = []
        for row, best in zip(rows, self._each(rows, MASKED_LM, on_progress), strict=True):
            gaps = [[(tokenizer.decode([[id_]])[0], share) for share, id_ in own] for own in best.tolist()]
            shares = dict[str, float]()
            for number, gap in enumerate(gaps, 1):
                for word, share in gap:  # Two tokens can spell one word, with and without a space before it.
                    key = f"{number}:{word}" if len(gaps) > 1 else word
                    shares[key] = shares.get(key, 0) + share
            output = " ".join(gap[0][0] for gap in gaps)
            answers.append({"output": output, "probabilities": shares, "cut": row.length > prompt.input_length})
        return answers

    @torch.no_grad()
    def logits(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        """For each head [N, classes], of one batch, on the host."""
        batch = (fixed_batch if self.hardware.is_static else ragged_encoder_batch)(examples)
        assert isinstance(batch, EncoderBatch)
        with self.hardware.autocast(decoding=True):
            states = self.model.states(batch.to(self.hardware.device))
        logits = {head: F.linear(own.float(), *self.model.output_layer(head)) for head, own in states.items()}
        logits = {head: own.cpu()[: int(batch.picks[head].weights.sum())] for head, own in logits.items()}
        if not all(own.isfinite().all() for own in logits.values()):
            raise SpanloomError("The model's outputs are not finite. Its weights are broken.")
        return logits

    def _each(self, rows: Sequence[EncoderInput], head: str, on_progress: OnProgress) -> list[Tensor]:
        """For each row, its logits [positions, classes]; or, of the masked LM, its best [positions, few, 2]."""
        results, batches = dict[int, Tensor](), list(_batches([len(row.ids) for row in rows]))
        answered = self.map_batches(partial(_said, head=head), ([rows[at] for at in members] for members in batches))
        for members, parts in zip(batches, answered, strict=True):
            results |= zip(members, parts.split([len(rows[at].positions) for at in members]), strict=True)
            on_progress(len(results))
        return [results[at] for at in range(len(rows))]


def _said(labeller: EncoderRunner, rows: list[EncoderInput], head: str) -> Tensor:
    positions = [np.array(row.positions, np.int64) for row in rows]
    examples = [
        Example(np.array(row.ids), head_targets={head: HeadTargets(own, own)}, second_length=row.second)
        for row, own in zip(rows, positions, strict=True)
    ]
    logits = labeller.logits(examples)[head]
    if head != MASKED_LM:
        return logits
    shares = logits.softmax(1)[:, : labeller.tokenizer.size]
    shares[:, labeller.tokenizer.special_ids] = 0
    return torch.stack([own.double() for own in shares.topk(_CANDIDATES)], 2)


Runner = Generator | EncoderRunner


def make_runner(model: Model, tokenizer: Tokenizer, hardware: Hardware, deal: Dispatch | None = None) -> Runner:
    return (
        EncoderRunner(model, tokenizer, hardware, deal)
        if isinstance(model, Bert)
        else Generator(model, tokenizer, hardware, deal)
    )


def classes_of(classifier: Classifier, labels: Sequence[str]) -> dict[str, int]:
    """The class of each of `labels`. A model from elsewhere may spell them in another case, or only number them."""
    own = {label: number for number, label in enumerate(classifier.labels)}
    if not labels or classifier.kind == "number":
        return own
    if classifier.is_unnamed and len(labels) == len(own) and not own.keys() >= {*labels}:
        return {label: number for number, label in enumerate(labels)}
    loose = {label.casefold(): number for label, number in own.items()}
    for label in (label for label in labels if label.casefold() not in loose):
        shown = ", ".join(classifier.labels[:12])
        raise InputError(f"The model has no label {label!r}. Its own are {shown}; map the task's `labels` to those.")
    return {label: own.get(label, loose[label.casefold()]) for label in labels}


def _answer(kind: str, logits: Tensor, labels: list[str]) -> Answer:
    """From `logits` [positions, labels]."""
    if kind == "tags":
        return {"output": " ".join(labels[at] for at in logits.argmax(1).tolist())}
    if kind == "number":
        return {"output": f"{logits.item():.7g}"}
    shares = dict(
        zip(labels, (logits[0].sigmoid() if kind == "labels" else logits[0].softmax(0)).tolist(), strict=True)
    )
    output = listed(label for label in labels if shares[label] > 0.5) if kind == "labels" else likeliest(shares)
    return {"output": output, "probabilities": shares}


def _batches(lengths: list[int]) -> Iterator[list[int]]:
    ordered, start = sorted(range(len(lengths)), key=lambda at: -lengths[at]), 0
    while start < len(ordered):
        size = max(1, _TOKENS_AT_ONCE // lengths[ordered[start]])
        yield ordered[start : start + size]
        start += size
