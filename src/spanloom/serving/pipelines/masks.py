"""fill-mask: the likeliest tokens for each mask of a text."""

import re
from typing import Any

from spanloom.errors import InputError
from spanloom.inference.rows import Fields, RowRequest, RowResult
from spanloom.serving.model import ServedModel
from spanloom.serving.pipelines.base import Pipeline, Positive

_MAX_MASKS = 32
_NUMBERED = re.compile(r"(\d+):(.*)", re.DOTALL)  # a candidate for one of several masks, as `predict` names it


class FillMask(Pipeline):
    top_k: Positive | None = None

    def request(self, model: ServedModel, rows: list[Fields]) -> RowRequest:
        for number, row in enumerate(rows, 1):
            text = row[model.text_field]
            masks = len(_find_masks(model, text))
            if text and not masks:
                raise InputError(f"This model fills in [MASK], and input {number} has none.")
            # The reply repeats the text for each candidate of each mask.
            if masks > _MAX_MASKS or masks * len(text) * len(rows) > model.limits.max_body_bytes:
                raise InputError(f"Input {number} has too many masks for its length. None can have over {_MAX_MASKS}.")
        return model.request()

    def reply(self, model: ServedModel, row: Fields, result: RowResult) -> Any:
        if result.lacks_mask:
            raise InputError(f"The model reads the first {model.prompt.input_length} tokens, and they have no [MASK].")
        text = row[model.text_field]
        masks = _find_masks(model, text)
        by_mask: dict[int, list[dict[str, Any]]] = {}
        for name, score in sorted((result.probabilities or {}).items(), key=lambda item: -item[1]):
            numbered = _NUMBERED.fullmatch(name) if len(masks) > 1 else None
            index = int(numbered[1]) - 1 if numbered else 0
            word = numbered[2] if numbered else name
            sequence = text[: masks[index].start()] + word.removeprefix("##") + text[masks[index].end() :]
            candidate = {"score": score, "token": model.token_ids[word], "token_str": word, "sequence": sequence}
            by_mask.setdefault(index, []).append(candidate)
        lists = [by_mask[index][: self.top_k] for index in sorted(by_mask)]
        return lists[0] if len(lists) == 1 else lists


def _find_masks(model: ServedModel, text: str) -> list[re.Match[str]]:
    own_token = model.predictor.source.tokenizer.special_tokens["mask_token"]
    return list(re.finditer(rf"\[MASK\]|{re.escape(own_token)}", text))
