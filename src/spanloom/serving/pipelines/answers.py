"""question-answering: a stretch of the context that an encoder picks, or the answer that an encoder-decoder writes."""

from typing import Annotated, Any

from pydantic import Field

from spanloom.evaluation.generation_options import GenerationOptions
from spanloom.evaluation.no_answer import ALWAYS_ANSWER
from spanloom.inference.rows import Fields, RowRequest, RowResult
from spanloom.metrics.answers import NO_ANSWER
from spanloom.serving.model import SENT_CONTEXT, ServedModel
from spanloom.serving.outputs import RankedAnswers
from spanloom.serving.pipelines.base import InputLength, Overlap, Pipeline
from spanloom.serving.pipelines.generation import TextGeneration
from spanloom.tasks.outputs.span import MAX_ANSWER_TOKENS


class QuestionAnswering(Pipeline):
    top_k: Annotated[int, Field(ge=1, le=20)] = 1
    max_answer_len: Annotated[int, Field(ge=1, le=512)] = MAX_ANSWER_TOKENS
    max_seq_len: InputLength | None = None
    doc_stride: Overlap | None = None
    handle_impossible_answer: bool = True  # by the model's own threshold, as in `predict`
    max_question_len: int | None = None  # no effect: a question keeps up to half of a window
    align_to_words: bool | None = None  # no effect: an answer is made of whole tokens

    def request(self, model: ServedModel, rows: list[Fields]) -> RowRequest:
        is_plain = self.top_k == 1 and self.max_answer_len == MAX_ANSWER_TOKENS
        return model.request(
            input_length=self.max_seq_len,
            overlap=self.doc_stride,
            no_answer_threshold=None if self.handle_impossible_answer else ALWAYS_ANSWER,
            output=None if is_plain else RankedAnswers(self.top_k, self.max_answer_len),
        )

    def reply(self, model: ServedModel, row: Fields, result: RowResult) -> Any:
        return result.output[0] if self.top_k == 1 and isinstance(result.output, list) else result.output


class WrittenAnswer(TextGeneration):
    """The offsets are those of the answer's first occurrence in the context, or 0 if it has none."""

    # Clients send these for any model. They have no effect: the model writes what it has learned to.
    handle_impossible_answer: bool | None = None
    max_answer_len: int | None = None

    def _options(self, model: ServedModel) -> GenerationOptions:
        """On its own, `top_k` is the number of answers here."""
        options = super()._options(model)
        if self.do_sample or options.given().keys() != {"top_k"}:
            return options
        return GenerationOptions(beams=self.top_k, n_best=self.top_k)

    def reply(self, model: ServedModel, row: Fields, result: RowResult) -> Any:
        context = row.get(SENT_CONTEXT, row[model.text_field])
        answers = []
        for output in super().reply(model, row, result):
            answer = "" if output[self.key] == NO_ANSWER else output[self.key]
            start = context.find(answer)
            end = start + len(answer) if start >= 0 else 0
            answers.append({"answer": answer, "start": max(start, 0), "end": end, "score": None} | output)
        return answers if len(answers) > 1 else answers[0]

    def combine(self, replies: list[Any], is_batch: bool) -> Any:
        return replies if is_batch else replies[0]
