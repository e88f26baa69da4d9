"""Turns texts into an encoder-decoder's inputs: token ids, truncated to a limit, and one end token."""

from collections.abc import Sequence

from spanloom.tasks.examples import Sequences
from spanloom.tasks.settings import Prompt
from spanloom.tasks.split_statistics import TokenizedInputs
from spanloom.tasks.template import Text
from spanloom.tasks.truncation import drop_unreachable, indices_to_keep, may_fit
from spanloom.tokenization.tokenizer import Tokenizer
from spanloom.tokenization.word_cache import WordCache


def encode_seq2seq_inputs(
    texts: Sequence[Text], prompt: Prompt, tokenizer: Tokenizer, words: WordCache | None = None
) -> TokenizedInputs:
    words = words or WordCache(tokenizer)
    limit = prompt.input_length - 1
    sequences = words.ids([text.string if may_fit(text, limit) else "" for text in texts])
    lengths = [len(ids) + 1 for ids in sequences]
    # Truncating needs the tokens' offsets, which take much longer to compute.
    long_rows = [row for row, text in enumerate(texts) if len(sequences[row]) > limit or not may_fit(text, limit)]
    long_texts = [drop_unreachable(texts[row], limit) for row in long_rows]
    encodings = tokenizer.encode([text.string for text in long_texts])
    truncated = {}
    for row, text, encoding in zip(long_rows, long_texts, encodings, strict=True):
        ids = encoding.ids
        lengths[row] = len(ids) * len(texts[row].string) // len(text.string) + 1
        if len(ids) > limit:
            bounds = [0, *(end for _, end in encoding.offsets)]
            kept = indices_to_keep(bounds[1:], text.spans, limit, prompt.truncate)
            ids = [ids[i] for i in kept]
            truncated[row] = "".join(text.string[bounds[i] : bounds[i + 1]] for i in kept)
        sequences[row] = ids
    for ids in sequences:
        if ids[-1:] != [tokenizer.end_id]:  # A cell may end with the end token already.
            ids.append(tokenizer.end_id)
    return TokenizedInputs(Sequences.of(sequences), lengths, truncated)
