"""The options of generation, which `predict` and `eval` share."""

from typing import Annotated, Any

from typer import Option


def _option(metavar: str, help: str) -> Any:
    return Option(metavar=metavar, help=help, show_default=False)


Beams = Annotated[int | None, _option("N", "The beam search width; 1 is greedy.")]
Temperature = Annotated[float | None, _option("T", "Sample, with the logits divided by T. 0 turns sampling off.")]
TopP = Annotated[float | None, _option("P", "Sample among the likeliest tokens whose probabilities add up to P.")]
TopK = Annotated[int | None, _option("K", "Sample among the K likeliest tokens. Default: 50; 0 is all.")]
Seed = Annotated[int | None, _option("N", "A sample depends only on this seed and on its input. Default: 0.")]
MinTokens = Annotated[int | None, _option("N", "The minimum output length, in tokens.")]
NoRepeatNgram = Annotated[int | None, _option("N", "No N tokens in a row occur twice in an output.")]
RepetitionPenalty = Annotated[float | None, _option("X", "Above 1, an output's earlier tokens become less likely.")]
LengthPenalty = Annotated[float | None, _option("X", "Beam search divides log-probabilities by length ** X.")]
NBest = Annotated[int | None, _option("N", "Give N outputs for each input: the best beams, or samples.")]
