"""Loads each kind of vocabulary file as a `tokenizers.Tokenizer`."""

import logging
import re
import unicodedata
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from spanloom.readers.files import TextFile
from spanloom.tokenization.tokenizer_config import (
    CONFIG_FILE,
    apply_settings,
    frames_with_bos_and_eos,
    read_json_beside,
)

log = logging.getLogger(__name__)
PAD = "<pad>"
END = "</s>"
UNKNOWN = "<unk>"
SENTINEL = re.compile(r"▁?<extra_id_\d+>")
_SENTINEL_COUNT = 100
WORDPIECE_TOKENS = {
    f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")
}  # In id order.


def load_tokenizer_json(path: Path, settings: dict[str, Any]) -> Tokenizer:
    backend = Tokenizer.from_file(str(path))
    apply_settings(backend, settings, path)
    return backend


def load_sentencepiece(path: Path, settings: dict[str, Any]) -> Tokenizer:
    """Convert a SentencePiece unigram model, for releases such as mT5 and DeBERTa-v3 that ship no tokenizer.json."""
    from sentencepiece import sentencepiece_model_pb2 as schema

    proto = schema.ModelProto.FromString(path.read_bytes())
    if proto.trainer_spec.model_type != schema.TrainerSpec.UNIGRAM or not proto.pieces:
        raise ValueError("it is not a SentencePiece unigram model")
    pieces = [(piece.piece, piece.score) for piece in proto.pieces]
    is_for_encoder = {"[CLS]", END} & dict(pieces).keys() == {"[CLS]"}
    sentinel_count = 0 if is_for_encoder else settings.get("extra_ids", _SENTINEL_COUNT)
    # DeBERTa-v3 has pieces for bytes, which transformers does not use.
    byte_fallback = proto.trainer_spec.byte_fallback and not is_for_encoder
    backend = _unigram(pieces, proto.trainer_spec.unk_id, byte_fallback, sentinel_count)
    if charsmap := proto.normalizer_spec.precompiled_charsmap:
        backend.normalizer = normalizers.Precompiled(charsmap)
    _add_tokens(backend, path)
    if is_for_encoder:
        special = [token for token in WORDPIECE_TOKENS.values() if backend.token_to_id(token) is not None]
        backend.add_special_tokens([*special, "[MASK]"])  # If the file lacks it, it gets the next id.
    apply_settings(backend, settings, path)
    return backend


def load_piece_list(path: Path, settings: dict[str, Any]) -> Tokenizer:
    """Load BERT's vocab.txt, or a list of SentencePiece pieces, one per line, such as Cerebras publishes.

    SentencePiece pieces get T5's special ids, and equal scores unless a second column gives them.
    """
    lines = [line.rstrip("\r\n") for line in TextFile(path).lines(lf_only=True)]
    if "[CLS]" in map(str.strip, lines):
        return _from_wordpieces(lines, path, settings)
    rows = [line.split("\t") for line in lines if line.strip()]
    scores = {piece: float(rest[0]) if rest else -10.0 for piece, *rest in rows if not SENTINEL.fullmatch(piece)}
    special = dict.fromkeys((PAD, END, UNKNOWN), 0.0)
    pieces = list((special | scores | special).items())  # The special tokens come first, and keep their score.
    backend = _unigram(pieces, unk_id=2, byte_fallback="<0x00>" in scores, sentinel_count=_SENTINEL_COUNT)
    backend.normalizer = normalizers.NFKC()
    return backend


def wordpiece_pipeline(model: Any, lowercase: bool, strip_accents: bool, split_cjk: bool = True) -> Tokenizer:
    backend = Tokenizer(model)
    backend.normalizer = normalizers.BertNormalizer(True, split_cjk, strip_accents, lowercase)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece(cleanup=False)
    return backend


def _from_wordpieces(lines: list[str], path: Path, settings: dict[str, Any]) -> Tokenizer:
    """Use line numbers as ids. Take the casing from the `settings`, or infer it from the tokens."""
    while not lines[-1].strip():
        lines.pop()
    ids = {line.strip(" \t") or line: id_ for id_, line in enumerate(lines)}
    lowercase = settings.get("do_lower_case")
    strip_accents = lowercase
    if lowercase is None:
        text = "".join(token for token in ids if not re.fullmatch(r"\[.+]|<.+>", token))
        lowercase = bool(re.search("[a-z]", text)) and not re.search("[A-Z]", text)
        has_accents = any(unicodedata.category(char) == "Mn" for char in unicodedata.normalize("NFD", text))
        strip_accents = lowercase and not has_accents
        if lowercase:
            absent = "capitals or accents" if strip_accents else "capitals"
            log.info("%s has no %s, so input text loses them. Override do_lower_case in %s.", path, absent, CONFIG_FILE)
    if settings.get("strip_accents") is not None:
        strip_accents = settings["strip_accents"]
    model = models.WordPiece(ids, unk_token="[UNK]")
    split_cjk = settings.get("tokenize_chinese_chars", True)
    backend = wordpiece_pipeline(model, bool(lowercase), bool(strip_accents), split_cjk)
    if frames_with_bos_and_eos(settings) and {"<s>", END} <= ids.keys():
        backend.add_special_tokens(["<s>", PAD, END, "[UNK]", AddedToken("<mask>", lstrip=True, normalized=False)])
        backend.post_processor = processors.RobertaProcessing((END, ids[END]), ("<s>", ids["<s>"]))
    else:
        backend.add_special_tokens([token for token in WORDPIECE_TOKENS.values() if token in ids])
    _add_tokens(backend, path)
    return backend


def _add_tokens(backend: Tokenizer, path: Path) -> None:
    ids = read_json_beside(path, "added_tokens.json")
    backend.add_tokens([token for token in sorted(ids, key=ids.get) if not SENTINEL.fullmatch(token)])


def _unigram(pieces: list[tuple[str, float]], unk_id: int, byte_fallback: bool, sentinel_count: int) -> Tokenizer:
    """Build a unigram tokenizer from pieces and their scores, appending sentinels unless the pieces include some."""
    has_sentinels = any(SENTINEL.fullmatch(piece) for piece, _ in pieces)
    sentinels = [] if has_sentinels else [f"<extra_id_{number}>" for number in reversed(range(sentinel_count))]
    vocabulary = pieces + [(sentinel, 0.0) for sentinel in sentinels]
    backend = Tokenizer(models.Unigram(vocabulary, unk_id, byte_fallback))
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    byte_decoders = [decoders.ByteFallback()] if byte_fallback else []
    backend.decoder = decoders.Sequence([*byte_decoders, decoders.Metaspace()])
    special = [token for token in (PAD, END, UNKNOWN) if backend.token_to_id(token) is not None]
    backend.add_special_tokens(special + sentinels)
    return backend
