"""text-generation, summarization and translation: the text that an encoder-decoder writes."""

import re
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from spanloom.errors import InputError
from spanloom.evaluation.generation_options import GenerationOptions
from spanloom.inference.rows import Fields, RowRequest, RowResult
from spanloom.serving.model import ServedModel
from spanloom.serving.pipelines.base import InputLength, Pipeline, Positive

# The names that `transformers` has for the options of `predict`. A request may use either.
_API_NAMES = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "beams": "num_beams",
    "no_repeat_ngram": "no_repeat_ngram_size",
    "n_best": "num_return_sequences",
}


class TextGeneration(Pipeline):
    key: ClassVar[str] = "generated_text"

    max_new_tokens: Positive | None = None
    min_new_tokens: int | None = None
    num_beams: int | None = None
    num_return_sequences: int | None = None
    no_repeat_ngram_size: int | None = None
    repetition_penalty: float | None = None
    length_penalty: float | None = None
    do_sample: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    truncate: InputLength | None = None
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], Field(max_length=16)] | None = None
    return_full_text: bool = False
    details: bool = False
    clean_up_tokenization_spaces: bool | None = None  # no effect: the model's tokenizer decides
    decoder_input_details: Literal[False] = False  # Some clients always send these two.
    watermark: Literal[False] = False

    @model_validator(mode="wrap")
    @classmethod
    def _accept_other_names(cls, values: Any, validate: Any) -> Any:
        """Summarization and translation nest the options under `generate_parameters`."""
        if isinstance(values.get("generate_parameters"), dict):
            values = dict(values)
            values |= values.pop("generate_parameters")
        return validate({_API_NAMES.get(name, name): value for name, value in values.items()})

    def request(self, model: ServedModel, rows: list[Fields]) -> RowRequest:
        try:
            options = self._options(model)
            return model.request(max_tokens=self.max_new_tokens, generation=options, input_length=self.truncate)
        except InputError as error:
            raise InputError(re.sub(r"--([a-z-]+)", _parameter_name, str(error))) from None

    def _options(self, model: ServedModel) -> GenerationOptions:
        options = GenerationOptions(
            beams=self.num_beams,
            temperature=0 if self.do_sample is False else self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            seed=self.seed,
            min_tokens=self.min_new_tokens,
            no_repeat_ngram=self.no_repeat_ngram_size,
            repetition_penalty=self.repetition_penalty,
            length_penalty=self.length_penalty,
            n_best=self.num_return_sequences,
        )
        samples = options.samples or model.plain_request.generation.samples
        return replace(options, temperature=1) if self.do_sample and not samples and self.temperature != 0 else options

    def reply(self, model: ServedModel, row: Fields, result: RowResult) -> Any:
        prefix = model.plain_request.template.render(row).string if self.return_full_text else ""
        outputs: list[dict[str, Any]] = []
        for text in result.n_best or [result.output]:
            stop_ends = [text.index(stop) + len(stop) for stop in self.stop or () if stop in text]
            outputs.append({self.key: prefix + text[: min(stop_ends, default=None)]})
            if self.details and len(outputs) == 1:  # `at_limit` is about the first output.
                reason = "stop_sequence" if stop_ends else "length" if result.at_limit else "eos_token"
                outputs[0]["details"] = {"finish_reason": reason, "seed": self.seed, "prefill": [], "tokens": []}
        return outputs

    def combine(self, replies: list[Any], is_batch: bool) -> Any:
        """As in `transformers`, a batch has an object for each input, or a list if it asks for several outputs."""
        if not is_batch:
            return replies[0]
        return replies if any(len(outputs) > 1 for outputs in replies) else [output for (output,) in replies]


class Summarization(TextGeneration):
    key: ClassVar[str] = "summary_text"


class Translation(TextGeneration):
    key: ClassVar[str] = "translation_text"


def _parameter_name(flag: re.Match[str]) -> str:
    name = flag[1].replace("-", "_")
    return _API_NAMES.get(name, name)
