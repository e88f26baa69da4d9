"""Trains a vocabulary on a sample of raw text."""

import hashlib
import heapq
import io
import logging
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from spanloom.errors import InputError
from spanloom.progress import Progress
from spanloom.readers.corpus_files import FilePart
from spanloom.readers.documents import Documents, ReadOptions
from spanloom.tokenization.backends import NormalizerStep
from spanloom.tokenization.normalizers import Normalizer
from spanloom.tokenization.offsets import WORDPIECE_WORD
from spanloom.tokenization.pipelines import add_special_tokens, wordpiece_normalizer
from spanloom.tokenization.tokenizer import Tokenizer
from spanloom.tokenization.vocabulary_files import WORDPIECE_TOKENS, wordpiece_pipeline
from spanloom.tokenization.wordpiece_training import SUBWORD_PREFIX, learn_tokens

log = logging.getLogger(__name__)
KINDS = ("unigram", "wordpiece")
MEMORY_PER_BYTE = {"unigram": 30, "wordpiece": 10}  # Roughly the memory that training takes per byte of the sample.
_PASSAGE = re.compile(r"\S(?:[^\n]{0,998}\S(?!\S)|[^\s]{0,999})")  # SentencePiece drops lines of over 4,192 bytes.
_MIN_ALPHABET_LIMIT = 1000


def sample_passages(
    parts: list[FilePart], reading: ReadOptions, max_bytes: int, seed: int, progress: Progress
) -> tuple[list[str], int]:
    """Return distinct, shuffled passages of at most `max_bytes` in total, and the number of bytes that were read.

    The passages with the lowest hashes are kept, so every file is represented, whatever the order of the files.
    """
    heap: list[tuple[int, bytes]] = []  # Hashes are negated, so that the highest is popped first.
    kept_hashes = set()
    bytes_kept = 0
    bytes_read = 0
    hash_limit = 2**64
    with progress.bar("sample", len(parts)) as bar:
        for done, part in enumerate(parts, 1):
            documents = Documents(part, reading, Normalizer.parse(reading.normalizer).normalize)
            for passage in (passage.encode() for text in documents for passage in _PASSAGE.findall(text)):
                bytes_read += len(passage)
                passage_hash = int.from_bytes(hashlib.blake2b(passage, digest_size=8, key=b"%d" % seed).digest())
                if passage_hash < hash_limit and passage_hash not in kept_hashes:
                    heapq.heappush(heap, (-passage_hash, passage))
                    kept_hashes.add(passage_hash)
                    bytes_kept += len(passage)
                    while bytes_kept > max_bytes:
                        negated_hash, dropped = heapq.heappop(heap)
                        hash_limit = -negated_hash
                        kept_hashes.remove(hash_limit)
                        bytes_kept -= len(dropped)
            if documents.are_pieces:
                raise InputError(f"{part.address} is already tokenized. A vocabulary is trained on raw text.")
            if documents.skipped:
                log.warning("Skipped %d broken records. The first is %s", documents.skipped, documents.first_skipped)
            bar(done)
    return [passage.decode() for _, passage in sorted(heap, reverse=True)], bytes_read


def hold_out(passages: list[str]) -> tuple[list[str], list[str]]:
    """Return the passages to train on, and those to measure on: 5% of them, up to 5,000."""
    count = min(int(0.05 * len(passages)), 5000)
    return passages[count:], passages[:count]


def train_unigram(passages: Sequence[str], size: int, lowercase: bool, folder: Path) -> Tokenizer:
    """Train `size` pieces with T5's special ids and byte fallback, add the sentinels, and write spiece.model."""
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
            num_threads=16,  # The result depends on the number of threads, so it is the same on every machine.
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        if limit := re.search(r"value <= (\d+)", str(error)):
            message = f"There is too little text for {size:,} pieces. Add text, or use --size {limit[1]}."
        elif limit := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
            message = f"The byte pieces and this text's characters alone need --size {limit[1]} or more."
        else:
            message = f"SentencePiece can't train on this text: {error}"
        raise InputError(message) from None
    (folder / "spiece.model").write_bytes(model.getvalue())
    return Tokenizer.load(folder / "spiece.model")


def train_wordpiece(passages: Sequence[str], size: int, lowercase: bool, strip_accents: bool) -> Tokenizer:
    """Train at most `size` tokens, of which BERT's five special tokens come first."""
    special = list(WORDPIECE_TOKENS.values())
    normalizer = wordpiece_normalizer(lowercase, strip_accents)
    normalize = NormalizerStep(normalizer)
    word_counts: Counter[str] = Counter()
    for spaced_word, count in Counter(word for passage in passages for word in passage.split(" ")).items():
        for word in WORDPIECE_WORD.findall(normalize(spaced_word)):
            word_counts[word] += count
    counts: Counter[str] = Counter()
    for word, count in word_counts.items():
        for char in word:
            counts[char] += count
    alphabet = sorted(sorted(counts, key=lambda char: (-counts[char], char))[: max(_MIN_ALPHABET_LIMIT, size // 4)])
    word_internal = [char for char in alphabet if len(WORDPIECE_WORD.findall(normalize(f"a{char}"))) == 1]
    first_tokens = [*special, *alphabet, *(SUBWORD_PREFIX + char for char in word_internal)]
    if len(first_tokens) > size:
        raise InputError(f"This text's characters alone need --size {len(first_tokens)} or more.")
    tokens = learn_tokens(word_counts, first_tokens, size)
    if len(tokens) < size:
        log.warning("This text has only %s pieces that occur twice.", f"{len(tokens):,}")
    pipeline = wordpiece_pipeline({token: id_ for id_, token in enumerate(tokens)}, normalizer, longest_word=200)
    add_special_tokens(pipeline, special)
    return Tokenizer(pipeline)


def measure_quality(tokenizer: Tokenizer, passages: list[str]) -> dict[str, float]:
    """Measure the tokens per word, and the percentages of unknown and byte-fallback tokens."""
    counts = Counter(id_ for ids in tokenizer.plain_ids(passages) for id_ in ids)
    total = max(1, counts.total())
    byte_tokens = sum(count for id_, count in counts.items() if re.fullmatch("<0x..>", tokenizer.pieces[id_]))
    return {
        "tokens_per_word": total / sum(len(passage.split()) for passage in passages),
        "unknown_percent": 100 * counts[tokenizer.unknown_id] / total,
        "byte_percent": 100 * byte_tokens / total,
    }
