"""Loads each kind of vocabulary file as a pipeline."""

import base64
import logging
import re
import unicodedata
from pathlib import Path
from typing import Any

from spanloom.readers.files import TextFile
from spanloom.tokenization.pipelines import (
    Pipeline,
    Step,
    add_special_tokens,
    add_tokens,
    added_token,
    metaspace,
    new_pipeline,
    read_pipeline,
    sequence,
    vocabulary_of,
    wordpiece_normalizer,
)
from spanloom.tokenization.tokenizer_config import (
    CONFIG_FILE,
    apply_settings,
    frames_with_bos_and_eos,
    read_json_beside,
)
from spanloom.tokenization.wordpiece_training import SUBWORD_PREFIX

log = logging.getLogger(__name__)
PAD = "<pad>"
END = "</s>"
UNKNOWN = "<unk>"
SENTINEL = re.compile(r"▁?<extra_id_\d+>")
_SENTINEL_COUNT = 100
WORDPIECE_TOKENS = {
    f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")
}  # In id order.


def load_tokenizer_json(path: Path, settings: dict[str, Any]) -> Pipeline:
    pipeline = read_pipeline(path)
    apply_settings(pipeline, settings, path)
    return pipeline


def load_sentencepiece(path: Path, settings: dict[str, Any]) -> Pipeline:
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
    pipeline = _unigram(pieces, proto.trainer_spec.unk_id, byte_fallback, sentinel_count)
    if charsmap := proto.normalizer_spec.precompiled_charsmap:
        pipeline["normalizer"] = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(charsmap).decode()}
    _add_tokens(pipeline, path)
    if is_for_encoder:
        ids = vocabulary_of(pipeline)
        special = [token for token in WORDPIECE_TOKENS.values() if token in ids]
        add_special_tokens(pipeline, [*special, "[MASK]"])  # If the file lacks it, it gets the next id.
    apply_settings(pipeline, settings, path)
    return pipeline


def load_piece_list(path: Path, settings: dict[str, Any]) -> Pipeline:
    """Load BERT's vocab.txt, or a list of SentencePiece pieces, one per line, such as Cerebras publishes.

    SentencePiece pieces get T5's special ids, and equal scores unless a second column gives them.
    """
    lines = [line.rstrip("\r\n") for line in TextFile(path).lines(lf_only=True)]
    if "[CLS]" in map(str.strip, lines):
        return _from_wordpieces(lines, path, settings)
    rows = [line.split("\t") for line in lines if line.strip()]
    if not rows:
        raise ValueError("it is empty")
    scores = {piece: float(rest[0]) if rest else -10.0 for piece, *rest in rows if not SENTINEL.fullmatch(piece)}
    special = dict.fromkeys((PAD, END, UNKNOWN), 0.0)
    pieces = list((special | scores | special).items())  # The special tokens come first, and keep their score.
    pipeline = _unigram(pieces, unk_id=2, byte_fallback="<0x00>" in scores, sentinel_count=_SENTINEL_COUNT)
    pipeline["normalizer"] = {"type": "NFKC"}
    return pipeline


def wordpiece_pipeline(ids: dict[str, int], normalizer: Step, longest_word: int = 100) -> Pipeline:
    model = {
        "type": "WordPiece",
        "unk_token": "[UNK]",
        "continuing_subword_prefix": SUBWORD_PREFIX,
        "max_input_chars_per_word": longest_word,
        "vocab": ids,
    }
    decoder = {"type": "WordPiece", "prefix": SUBWORD_PREFIX, "cleanup": False}
    return new_pipeline(model, normalizer=normalizer, pre_tokenizer={"type": "BertPreTokenizer"}, decoder=decoder)


def bos_eos_processor(ids: dict[str, int]) -> Step:
    """Return the post-processor that wraps a text in <s> and </s>."""
    options = {"trim_offsets": True, "add_prefix_space": True}
    return {"type": "RobertaProcessing", "sep": [END, ids[END]], "cls": ["<s>", ids["<s>"]]} | options


def _from_wordpieces(lines: list[str], path: Path, settings: dict[str, Any]) -> Pipeline:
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
    split_cjk = settings.get("tokenize_chinese_chars", True)
    pipeline = wordpiece_pipeline(ids, wordpiece_normalizer(bool(lowercase), bool(strip_accents), bool(split_cjk)))
    if frames_with_bos_and_eos(settings) and {"<s>", END} <= ids.keys():
        add_special_tokens(pipeline, ["<s>", PAD, END, "[UNK]"])
        add_special_tokens(pipeline, ["<mask>"], lstrip=True)
        pipeline["post_processor"] = bos_eos_processor(ids)
    else:
        add_special_tokens(pipeline, [token for token in WORDPIECE_TOKENS.values() if token in ids])
    _add_tokens(pipeline, path)
    return pipeline


def _add_tokens(pipeline: Pipeline, path: Path) -> None:
    ids = read_json_beside(path, "added_tokens.json")
    add_tokens(pipeline, [added_token(token) for token in sorted(ids, key=ids.get) if not SENTINEL.fullmatch(token)])


def _unigram(pieces: list[tuple[str, float]], unk_id: int, byte_fallback: bool, sentinel_count: int) -> Pipeline:
    """Build a unigram tokenizer from pieces and their scores, appending sentinels unless the pieces include some."""
    has_sentinels = any(SENTINEL.fullmatch(piece) for piece, _ in pieces)
    sentinels = [] if has_sentinels else [f"<extra_id_{number}>" for number in reversed(range(sentinel_count))]
    vocabulary = pieces + [(sentinel, 0.0) for sentinel in sentinels]
    byte_decoders = [{"type": "ByteFallback"}] if byte_fallback else []
    pipeline = new_pipeline(
        {"type": "Unigram", "unk_id": unk_id, "vocab": vocabulary, "byte_fallback": byte_fallback},
        pre_tokenizer=sequence("pre_tokenizer", [{"type": "WhitespaceSplit"}, metaspace()]),
        decoder=sequence("decoder", [*byte_decoders, metaspace()]),
    )
    ids = vocabulary_of(pipeline)
    add_special_tokens(pipeline, [*(token for token in (PAD, END, UNKNOWN) if token in ids), *sentinels])
    return pipeline
