"""Turns texts into an encoder-decoder's inputs: token ids, truncated to a limit, between the special tokens."""

from collections.abc import Sequence

import numpy as np

from spanloom.storage.sequences import Sequences
from spanloom.tasks.prompt import Prompt
from spanloom.tasks.split_statistics import TokenizedInputs
from spanloom.tasks.template import Text
from spanloom.tasks.truncation import drop_unreachable, indices_to_keep, without_long_texts
from spanloom.tokenization.tokenizer import Tokenizer
from spanloom.tokenization.word_cache import WordCache


def encode_seq2seq_inputs(
    texts: Sequence[Text], prompt: Prompt, tokenizer: Tokenizer, words: WordCache | None = None
) -> TokenizedInputs:
    words = words or WordCache(tokenizer)
    num_special = len(tokenizer.prefix_ids) + 1
    limit = prompt.input_length - num_special
    short_texts, is_long = without_long_texts(texts, limit)
    sequences = words.ids([text.string for text in short_texts])
    lengths = (sequences.lengths + num_special).tolist()
    # Truncating needs the tokens' offsets, which take much longer to compute.
    long_rows = np.flatnonzero(is_long | (sequences.lengths > limit)).tolist()
    long_texts = [drop_unreachable(texts[row], limit, tokenizer) for row in long_rows]
    encodings = tokenizer.encode([text.string for text in long_texts])
    truncated = {}
    kept_ids = []
    for row, text, encoding in zip(long_rows, long_texts, encodings, strict=True):
        ids = encoding.ids
        lengths[row] = len(ids) * len(texts[row].string) // len(text.string) + num_special
        if len(ids) > limit or len(text.string) < len(texts[row].string):
            bounds = [0, *(end for _, end in encoding.offsets)]
            kept = indices_to_keep(bounds[1:], text.spans, limit, prompt.truncate)
            ids = [ids[i] for i in kept]
            truncated[row] = "".join(text.string[bounds[i] : bounds[i + 1]] for i in kept)
        kept_ids.append(ids)
    sequences = sequences.replace(long_rows, kept_ids)
    has_end = np.append(-1, sequences.ids)[sequences.ends] == tokenizer.end_id  # A cell may end with that token.
    end_tokens = Sequences.of([[tokenizer.end_id], []]).take((has_end & (sequences.lengths > 0)).astype(np.int64))
    prefixes = Sequences.repeat(tokenizer.prefix_ids, len(texts))
    return TokenizedInputs(Sequences.join([prefixes, sequences, end_tokens]), lengths, truncated)
