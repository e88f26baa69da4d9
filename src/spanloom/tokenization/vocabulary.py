"""Trains a vocabulary on a sample of raw text."""

import hashlib
import heapq
import io
import logging
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tokenizers import models, trainers

from spanloom.errors import InputError
from spanloom.progress import Progress
from spanloom.readers.documents import Documents, Reading
from spanloom.readers.inputs import Part
from spanloom.tokenization.normalizers import Normalizer
from spanloom.tokenization.tokenizer import Tokenizer
from spanloom.tokenization.vocabulary_files import BERT_TOKENS, wordpiece_pipeline

log = logging.getLogger(__name__)
KINDS = ("unigram", "wordpiece")
MEMORY_PER_BYTE = {"unigram": 30, "wordpiece": 10}  # roughly, of the sample
_PASSAGE = re.compile(r"\S(?:[^\n]{0,998}\S(?!\S)|[^\s]{0,999})")  # SentencePiece drops lines of over 4,192 bytes.
_HELD_OUT = 0.05
_MOST_HELD_OUT = 5000
_THREADS = 16  # SentencePiece's sums depend on their number, so it is the same on every machine.
_ALPHABET = 1000


def sample(
    parts: Sequence[Part], reading: Reading, budget: int, seed: int, progress: Progress
) -> tuple[list[str], int]:
    """Passages of at most `budget` bytes in all, each once and in random order; and the bytes that were read.

    Those with the lowest hashes are kept, so every file has its share, whatever their order.
    """
    kept: list[tuple[int, bytes]] = []  # a heap, with the highest hash first
    ranks, size, read, ceiling = set[int](), 0, 0, 2**64
    with progress.bar("sample", len(parts)) as bar:
        for number, part in enumerate(parts):
            documents = Documents(part, reading, Normalizer.named(reading.normalizer).document)
            for passage in (own.encode() for text in documents for own in _PASSAGE.findall(text)):
                read += len(passage)
                rank = int.from_bytes(hashlib.blake2b(passage, digest_size=8, key=b"%d" % seed).digest())
                if rank < ceiling and rank not in ranks:
                    heapq.heappush(kept, (-rank, passage))
                    ranks.add(rank)
                    size += len(passage)
                    while size > budget:
                        negated, dropped = heapq.heappop(kept)
                        ranks.remove(ceiling := -negated)
                        size -= len(dropped)
            if documents.are_pieces:
                raise InputError(f"{part.address} is tokenized already. A vocabulary is trained on raw text.")
            if documents.skipped:
                log.warning(
                    "%d broken records were left out. The first is %s", documents.skipped, documents.first_skipped
                )
            bar(number + 1)
    return [passage.decode() for _, passage in sorted(kept, reverse=True)], read


def hold_out(passages: list[str]) -> tuple[list[str], list[str]]:
    """Those to train on, and those to measure on."""
    count = min(int(_HELD_OUT * len(passages)), _MOST_HELD_OUT)
    return passages[count:], passages[:count]


def train_unigram(passages: Sequence[str], size: int, lowercase: bool, folder: Path) -> Tokenizer:
    """`size` pieces with T5's ids and byte fallback, and the sentinels after them."""
    import sentencepiece

    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(passages),
            model_writer=model,
            vocab_size=size,
            pad_id=0,
            eos_id=1,
            unk_id=2,
            bos_id=-1,
            byte_fallback=True,
            normalization_rule_name="nmt_nfkc_cf" if lowercase else "nmt_nfkc",
            num_threads=_THREADS,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        if most := re.search(r"value <= (\d+)", str(error)):
            raise InputError(
                f"This text is too little for {size:,} pieces. Add text, or use --size {most[1]}."
            ) from None
        if least := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
            raise InputError(f"The bytes and this text's characters alone need --size {least[1]} or more.") from None
        raise InputError(f"SentencePiece can't train on this text: {error}") from None
    (folder / "spiece.model").write_bytes(model.getvalue())
    return Tokenizer.load(folder / "spiece.model")


def train_wordpiece(passages: Sequence[str], size: int, lowercase: bool, strip_accents: bool) -> Tokenizer:
    """At most `size` tokens, with BERT's five first."""
    special = list(BERT_TOKENS.values())
    draft = wordpiece_pipeline(models.WordPiece(unk_token="[UNK]"), lowercase, strip_accents)
    counts = Counter(c for passage in passages for c in draft.normalizer.normalize_str(passage) if c != " ")
    alphabet = sorted(sorted(counts, key=lambda c: (-counts[c], c))[: max(_ALPHABET, size // 4)])
    inside = [
        c for c in alphabet if len(draft.pre_tokenizer.pre_tokenize_str(draft.normalizer.normalize_str(f"a{c}"))) == 1
    ]
    # The trainer numbers these in the order of a hash table, and breaks ties by number. Given first, they are fixed.
    first = [*special, *alphabet, *(f"##{c}" for c in inside)]
    if len(first) > size:
        raise InputError(f"This text's characters alone need --size {len(first)} or more.")
    keys = {"initial_alphabet": alphabet, "limit_alphabet": len(alphabet), "min_frequency": 2, "show_progress": False}
    draft.train_from_iterator(passages, trainers.WordPieceTrainer(vocab_size=size, special_tokens=first, **keys))
    model = models.WordPiece(draft.get_vocab(), unk_token="[UNK]", max_input_chars_per_word=200)
    backend = wordpiece_pipeline(model, lowercase, strip_accents)
    backend.add_special_tokens(special)
    if backend.get_vocab_size() < size:
        log.warning("This text has only %s pieces that occur twice.", f"{backend.get_vocab_size():,}")
    return Tokenizer(backend)


def quality(tokenizer: Tokenizer, passages: list[str]) -> dict[str, float]:
    ids = Counter(id_ for own in tokenizer.plain_ids(passages) for id_ in own)
    total, as_bytes = (
        max(1, ids.total()),
        sum(n for id_, n in ids.items() if re.fullmatch("<0x..>", tokenizer.pieces[id_])),
    )
    return {
        "tokens_per_word": total / sum(len(passage.split()) for passage in passages),
        "unknown_percent": 100 * ids[tokenizer.unknown_id] / total,
        "byte_percent": 100 * as_bytes / total,
    }
