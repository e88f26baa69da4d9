"""Reads, builds and edits a tokenizer's pipeline as the JSON of a tokenizer.json.

That is format 1.0, which every version of `tokenizers` reads. The library's own classes differ between 0.x and 1.x,
and 1.x writes a format that `transformers` can't read.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

Pipeline = dict[str, Any]
Step = dict[str, Any]  # a normalizer, a pre-tokenizer, a post-processor or a decoder

_FORMAT = "1.0"
_SEQUENCE_KEYS = {
    "normalizer": "normalizers",
    "pre_tokenizer": "pretokenizers",
    "post_processor": "processors",
    "decoder": "decoders",
}
_MODEL_TYPES = {"merges": "BPE", "unk_id": "Unigram", "max_input_chars_per_word": "WordPiece"}  # by a key of theirs
SPACE_DROPPERS = ("BertPreTokenizer", "Whitespace", "WhitespaceSplit")  # pre-tokenizers
_WORD_SPLITTERS = (*SPACE_DROPPERS, "Metaspace", "ByteLevel")
_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHER_BYTES = [byte for byte in range(256) if byte not in _PRINTABLE_BYTES]
# The character that stands for each byte in a byte-level vocabulary: itself if it is printable, or one from U+0100.
BYTE_PIECES = [chr(byte if byte in _PRINTABLE_BYTES else 0x100 + _OTHER_BYTES.index(byte)) for byte in range(256)]


def new_pipeline(model: dict[str, Any], **steps: Step | None) -> Pipeline:
    empty: Pipeline = {"version": _FORMAT, "truncation": None, "padding": None, "added_tokens": []}
    return empty | dict.fromkeys(_SEQUENCE_KEYS) | steps | {"model": model}


def read_pipeline(path: Path) -> Pipeline:
    """Read a tokenizer.json, without the truncation and padding that it remembers from its last call."""
    stored = json.loads(path.read_bytes())
    if not isinstance(stored, dict) or not isinstance(stored.get("model"), dict):
        raise ValueError("it has no model")
    if stored.get("version", _FORMAT) != _FORMAT:
        raise ValueError(f"it is in format {stored['version']}. Use the file in format {_FORMAT} that it was made from")
    model = stored["model"]
    if "type" not in model:  # Early files leave it out.
        model = {"type": next((kind for key, kind in _MODEL_TYPES.items() if key in model), "WordLevel")} | model
    pipeline = new_pipeline(model, **{stage: stored.get(stage) for stage in _SEQUENCE_KEYS})
    # The library numbers the added tokens itself, whatever ids the file gives them.
    tokens = stored.get("added_tokens") or []
    add_tokens(pipeline, ({key: value for key, value in token.items() if key != "id"} for token in tokens))
    return pipeline


def to_json(pipeline: Pipeline) -> str:
    return json.dumps(pipeline, ensure_ascii=False, separators=(",", ":"))


def tokenizing_parts(pipeline: Pipeline) -> list[Any]:
    """Return all that decides a text's ids, in a form that is the same however a library has spelled the file."""
    model = {key: value for key, value in pipeline["model"].items() if value or key == "unk_id"}
    if model["type"] == "Unigram":  # Reading a score can change its last bit.
        model["vocab"] = [(piece, float(np.float32(score))) for piece, score in model["vocab"]]
    model["merges"] = [merge.split(" ") if isinstance(merge, str) else merge for merge in model.get("merges", ())]
    splitters = [_with_current_keys(step) for step in steps_of(pipeline, "pre_tokenizer")]
    return [model, pipeline["added_tokens"], steps_of(pipeline, "normalizer"), splitters]


def _with_current_keys(step: Step) -> Step:
    if step["type"] == "Metaspace":
        prepend_scheme = step.get("prepend_scheme", "always" if step.get("add_prefix_space", True) else "never")
        return metaspace(prepend_scheme) | {"replacement": step["replacement"], "split": step.get("split", True)}
    return {"use_regex": True} | step if step["type"] == "ByteLevel" else step


def steps_of(pipeline: Pipeline, stage: str) -> list[Step]:
    """Return the steps of a stage, such as "normalizer", whether it has none, one or a sequence."""
    step = pipeline[stage]
    steps = step.get(_SEQUENCE_KEYS[stage], [step]) if step else []
    return [{"type": None} | step for step in steps]  # Early files leave some types out.


def has_step(pipeline: Pipeline, stage: str, kind: str) -> bool:
    return any(step["type"] == kind for step in steps_of(pipeline, stage))


def splits_at_spaces(pipeline: Pipeline) -> bool:
    """Return whether words are tokenized one by one, so that no token spans a space."""
    steps = steps_of(pipeline, "pre_tokenizer")
    splits = [step["type"] in _WORD_SPLITTERS and step.get("split", step.get("use_regex", True)) for step in steps]
    has_added_phrase = any(" " in token["content"] for token in pipeline["added_tokens"])
    return bool(splits) and all(splits) and not has_added_phrase


def sequence(stage: str, steps: Iterable[Step]) -> Step:
    return {"type": "Sequence", _SEQUENCE_KEYS[stage]: list(steps)}


def replace(text: str, content: str) -> Step:
    return {"type": "Replace", "pattern": {"String": text}, "content": content}


def replace_regex(pattern: str, content: str = "") -> Step:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def metaspace(prepend_scheme: str = "always") -> Step:
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme, "split": True}


def byte_level(add_prefix_space: bool = True) -> Step:
    return {"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": True, "use_regex": True}


def wordpiece_normalizer(lowercase: bool, strip_accents: bool | None, split_cjk: bool = True) -> Step:
    options = {"handle_chinese_chars": split_cjk, "strip_accents": strip_accents, "lowercase": lowercase}
    return {"type": "BertNormalizer", "clean_text": True} | options


def bpe_model(ids: dict[str, int], merges: list[list[str]]) -> dict[str, Any]:
    unset = dict.fromkeys(("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix"))
    flags = dict.fromkeys(("fuse_unk", "byte_fallback", "ignore_merges"), False)
    return {"type": "BPE"} | unset | flags | {"vocab": ids, "merges": merges}


def vocabulary_of(pipeline: Pipeline) -> dict[str, int]:
    """Return the id of each token, the added ones included."""
    ids = pipeline["model"]["vocab"]
    if isinstance(ids, list):  # A unigram model lists its pieces with their scores.
        ids = {piece: id_ for id_, (piece, _) in enumerate(ids)}
    return dict(ids) | {token["content"]: token["id"] for token in pipeline["added_tokens"]}


def pieces_of(pipeline: Pipeline) -> list[str]:
    """Return the token of each id, or "" for an id that has none."""
    vocabulary = pipeline["model"]["vocab"]
    is_unigram = isinstance(vocabulary, list)  # It may hold a piece twice.
    by_id = dict(enumerate(piece for piece, _ in vocabulary)) if is_unigram else {}
    by_id |= {id_: piece for piece, id_ in vocabulary_of(pipeline).items()}
    return [by_id.get(id_, "") for id_ in range(max(by_id) + 1)]


def added_token(content: str, special: bool = False, **flags: bool) -> dict[str, Any]:
    """Describe a token that is matched in the text before the other steps."""
    defaults = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special}
    return {"content": content} | defaults | flags | {"special": special}


def add_tokens(pipeline: Pipeline, tokens: Iterable[dict[str, Any]]) -> None:
    """Add these results of `added_token`. One that the vocabulary has keeps its id, and any other gets the next."""
    ids = vocabulary_of(pipeline)
    by_id = {token["id"]: token for token in pipeline["added_tokens"]}
    next_id = max(len(pipeline["model"]["vocab"]), max(by_id, default=-1) + 1)
    for token in tokens:
        id_ = ids.setdefault(token["content"], next_id)
        next_id += id_ == next_id
        by_id[id_] = {"id": id_} | token
    pipeline["added_tokens"] = [by_id[id_] for id_ in sorted(by_id)]


def add_special_tokens(pipeline: Pipeline, contents: Iterable[str], **flags: bool) -> None:
    add_tokens(pipeline, (added_token(content, True, **flags) for content in contents))


def template_processor(single: str, pair: str, ids: dict[str, int]) -> Step:
    """Return the post-processor for two templates, such as "[CLS] $A [SEP]" and "[CLS] $A [SEP] $B:1 [SEP]:1"."""

    def item(word: str) -> dict[str, Any]:
        name, _, type_id = word.partition(":")
        kind = "Sequence" if name.startswith("$") else "SpecialToken"
        return {kind: {"id": name.removeprefix("$"), "type_id": int(type_id or 0)}}

    tokens = sorted(word for word in single.split() if word != "$A")
    return {
        "type": "TemplateProcessing",
        "single": [item(word) for word in single.split()],
        "pair": [item(word) for word in pair.split()],
        "special_tokens": {token: {"id": token, "ids": [ids[token]], "tokens": [token]} for token in tokens},
    }


def pair_template(pipeline: Pipeline) -> str:
    """Return how the pipeline joins two texts, as a template for `template_processor`."""
    for step in steps_of(pipeline, "post_processor"):
        if step["type"] == "BertProcessing":
            return "{cls[0]} $A {sep[0]} $B:1 {sep[0]}:1".format_map(step)
        if step["type"] == "RobertaProcessing":
            return "{cls[0]} $A {sep[0]} {sep[0]} $B {sep[0]}".format_map(step)
        if step["type"] == "TemplateProcessing":
            return " ".join(_template_word(kind, **fields) for item in step["pair"] for kind, fields in item.items())
    return "$A $B:1"


def _template_word(kind: str, id: str, type_id: int) -> str:
    name = f"${id}" if kind == "Sequence" else id
    return f"{name}:{type_id}" if type_id else name
