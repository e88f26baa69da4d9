"""Rules that change the scores of an output's next token, as the logits processors of `transformers` do."""

from dataclasses import dataclass

import torch
from torch import Tensor

from spanloom.evaluation.generation_options import GenerationOptions


@dataclass(frozen=True)
class Constraints:
    options: GenerationOptions
    banned: Tensor  # [N] ids that are never generated
    end_id: int

    def apply(self, scores: Tensor, sequences: Tensor) -> Tensor:
        """Change and return `scores` [N, V], for outputs that are `sequences` [N, L] so far, start token included."""
        length = sequences.shape[1]
        if penalty := self.options.repetition_penalty:
            seen = scores.gather(1, sequences)
            scores.scatter_(1, sequences, torch.where(seen < 0, seen * penalty, seen / penalty))
        if (size := self.options.no_repeat_ngram) and size <= length:
            ngrams = sequences.unfold(1, size, 1)  # [N, L - size + 1, size]
            rows, starts = (ngrams[:, :, :-1] == sequences[:, None, length - size + 1 :]).all(2).nonzero().T
            scores[rows, ngrams[rows, starts, -1]] = -torch.inf
        if length <= (self.options.min_tokens or 0):
            scores[:, self.end_id] = -torch.inf
        return scores.index_fill_(1, self.banned.to(scores.device), -torch.inf)
