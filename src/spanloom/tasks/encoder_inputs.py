"""Turns texts into an encoder's inputs, in the way that their task's output type asks for."""

from collections.abc import Sequence

from spanloom.tasks.encodings import EncoderInput, EncoderInputs
from spanloom.tasks.prompt import Prompt
from spanloom.tasks.template import Text
from spanloom.tokenization.tokenizer import Tokenizer
from spanloom.tokenization.word_cache import WordCache


def encode_as_arrays(texts: Sequence[Text], prompt: Prompt, tokenizer: Tokenizer, words: WordCache) -> EncoderInputs:
    return prompt.output.inputs(texts, prompt.limits, tokenizer, words)


def encode_for_encoder(texts: Sequence[Text], prompt: Prompt, tokenizer: Tokenizer) -> list[list[EncoderInput]]:
    """Return the inputs of each text: one, or several for a long text that is read in windows."""
    return encode_as_arrays(texts, prompt, tokenizer, WordCache(tokenizer)).by_text()
