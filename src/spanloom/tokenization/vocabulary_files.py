"""Each kind of vocabulary file as a tokenizer of the `tokenizers` library."""

import logging
import re
import unicodedata
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from spanloom.readers.files import TextFile
from spanloom.storage.files import read_json

log = logging.getLogger(__name__)
PAD, END, UNKNOWN = "<pad>", "</s>", "<unk>"
SENTINEL = re.compile(r"▁?<extra_id_\d+>")
SENTINELS = 100
BERT_TOKENS = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}  # in order of id


def from_json(path: Path) -> tokenizers.Tokenizer:
    return tokenizers.Tokenizer.from_file(str(path))


def from_sentencepiece(path: Path) -> tokenizers.Tokenizer:
    """The same unigram model, for releases such as T5 1.1 and mT5 that ship nothing else."""
    from sentencepiece import sentencepiece_model_pb2 as schema

    proto = schema.ModelProto.FromString(path.read_bytes())
    if proto.trainer_spec.model_type != schema.TrainerSpec.UNIGRAM or not proto.pieces:
        raise ValueError("it is not a SentencePiece unigram model")
    settings = path.with_name("tokenizer_config.json")
    count = read_json(settings).get("extra_ids", SENTINELS) if settings.is_file() else SENTINELS
    pieces = [(piece.piece, piece.score) for piece in proto.pieces]
    backend = _unigram(pieces, proto.trainer_spec.unk_id, proto.trainer_spec.byte_fallback, count)
    if charsmap := proto.normalizer_spec.precompiled_charsmap:
        backend.normalizer = normalizers.Precompiled(charsmap)
    _add_tokens(backend, path)
    return backend


def from_pieces(path: Path) -> tokenizers.Tokenizer:
    """SentencePiece's pieces, one to a line, as Cerebras lists them; or BERT's vocab.txt.

    The first get T5's ids, and by default equal scores.
    """
    listed = [line.rstrip("\r\n") for line in TextFile(path).lines(only_at_line_feeds=True)]
    if "[CLS]" in map(str.strip, listed):
        return _from_wordpieces(listed, path)
    lines = [line.split("\t") for line in listed if line.strip()]
    scores = {line[0]: float(line[1]) if len(line) > 1 else -10.0 for line in lines if not SENTINEL.fullmatch(line[0])}
    special = dict.fromkeys((PAD, END, UNKNOWN), 0.0)
    backend = _unigram(list((special | scores | special).items()), 2, "<0x00>" in scores, SENTINELS)
    backend.normalizer = normalizers.NFKC()
    return backend


def wordpiece_pipeline(
    model: Any, lowercase: bool, strip_accents: bool, split_cjk: bool = True
) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.BertNormalizer(True, split_cjk, strip_accents, lowercase)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece(cleanup=False)
    return backend


def _from_wordpieces(lines: list[str], path: Path) -> tokenizers.Tokenizer:
    """A token's id is its line. The list does not say how case is treated, but its settings or its pieces show it."""
    while not lines[-1].strip():
        lines.pop()
    ids = {line.strip(" \t") or line: id_ for id_, line in enumerate(lines)}
    beside = path.with_name("tokenizer_config.json")
    settings = read_json(beside) if beside.is_file() else {}
    lowercase, strip_accents = settings.get("do_lower_case"), settings.get("strip_accents")
    if lowercase is None:
        text = "".join(token for token in ids if not re.fullmatch(r"\[.+]|<.+>", token))
        lowercase = bool(re.search("[a-z]", text)) and not re.search("[A-Z]", text)
        has_marks = any(unicodedata.category(c) == "Mn" for c in unicodedata.normalize("NFD", text))
        strip_accents = lowercase and not has_marks
        if lowercase:
            lacks = "capitals or accents" if strip_accents else "capitals"
            log.info(
                "%s has no %s, so text loses its own. Set do_lower_case in %s to decide.", path, lacks, beside.name
            )
    backend = wordpiece_pipeline(
        models.WordPiece(ids, unk_token="[UNK]"),
        bool(lowercase),
        bool(lowercase if strip_accents is None else strip_accents),
        settings.get("tokenize_chinese_chars", True),
    )
    backend.add_special_tokens([token for token in BERT_TOKENS.values() if token in ids])
    _add_tokens(backend, path)
    return backend


def _add_tokens(backend: tokenizers.Tokenizer, path: Path) -> None:
    if (added := path.with_name("added_tokens.json")).is_file():
        ids = read_json(added)
        backend.add_tokens([token for token in sorted(ids, key=ids.__getitem__) if not SENTINEL.fullmatch(token)])


def _unigram(pieces: list[tuple[str, float]], unknown: int, byte_fallback: bool, count: int) -> tokenizers.Tokenizer:
    has_sentinels = any(SENTINEL.fullmatch(piece) for piece, _ in pieces)
    sentinels = [] if has_sentinels else [f"<extra_id_{number}>" for number in reversed(range(count))]
    vocabulary = pieces + [(sentinel, 0.0) for sentinel in sentinels]
    backend = tokenizers.Tokenizer(models.Unigram(vocabulary, unknown, byte_fallback))
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    from_bytes = [decoders.ByteFallback()] if byte_fallback else []
    backend.decoder = decoders.Sequence([*from_bytes, decoders.Metaspace()])
    special = [token for token in (PAD, END, UNKNOWN) if backend.token_to_id(token) is not None]
    backend.add_special_tokens(special + sentinels)
    return backend
