"""Loads the two vocabularies of bytes that ship no tokenizer.json: ByT5's, which has no file, and byte-level BPE."""

from pathlib import Path
from typing import Any

from spanloom.storage.files import read_json
from spanloom.tokenization.pipelines import (
    BYTE_PIECES,
    Pipeline,
    add_special_tokens,
    add_tokens,
    added_token,
    bpe_model,
    byte_level,
    new_pipeline,
    replace,
    sequence,
    vocabulary_of,
)
from spanloom.tokenization.tokenizer_config import CONFIG_FILE, read_json_beside, read_settings
from spanloom.tokenization.vocabulary_files import END, PAD, UNKNOWN, bos_eos_processor

BPE_FILES = ("vocab.json", "merges.txt", "special_tokens_map.json")
# Span corruption marks its gaps with the last 100 bytes, from 0xFF down (Xue et al., 2022).
BYTE_SENTINEL_IDS = range(258, 158, -1)
# The first 11 of those never occur in UTF-8, so they get names by which a text can ask for a gap to be filled.
GAP_TOKENS = [f"<gap_{number}>" for number in range(11)]

_BYTE_CLASS = "ByT5Tokenizer"
_BPE_CLASSES = ("RobertaTokenizer", "RobertaTokenizerFast")
_BYTE_EXTRA_IDS = 125
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")


def declares_bytes(folder: Path) -> bool:
    """Return whether the folder's config files say that the model reads UTF-8 bytes."""
    return read_settings(folder / CONFIG_FILE).get("tokenizer_class") == _BYTE_CLASS


def load_bytes(path: Path, settings: dict[str, Any]) -> Pipeline:
    """Build the tokenizer in which a byte's id is its value plus 3. `path` is the file that `settings` come from."""
    pieces = [PAD, END, UNKNOWN, *BYTE_PIECES[: -len(GAP_TOKENS)], *reversed(GAP_TOKENS)]
    pipeline = new_pipeline(
        bpe_model({piece: id_ for id_, piece in enumerate(pieces)}, []),
        pre_tokenizer=byte_level(add_prefix_space=False),
        # Bytes that form no character are dropped. The first step has turned them into U+FFFD.
        decoder=sequence("decoder", [byte_level(), replace("\ufffd", "")]),
    )
    add_special_tokens(pipeline, (PAD, END, UNKNOWN), lstrip=True, rstrip=True)
    add_special_tokens(pipeline, GAP_TOKENS)
    extra_ids = [f"<extra_id_{number}>" for number in range(settings.get("extra_ids", _BYTE_EXTRA_IDS))]
    _add_declared_tokens(pipeline, path, settings, extra_ids)
    return pipeline


def load_byte_level_bpe(path: Path, settings: dict[str, Any]) -> Pipeline:
    """Load the vocab.json at `path` and the merges.txt beside it, as a tokenizer that wraps a text in <s> and </s>."""
    if (name := settings.get("tokenizer_class")) and name not in _BPE_CLASSES:
        raise ValueError(f"it is made for the class {name}, which needs a tokenizer.json")
    merges = path.with_name("merges.txt")
    if not merges.is_file():
        raise ValueError(f"there is no {merges.name} beside it")
    ids = read_json(path)
    special = ["<s>", PAD, END, UNKNOWN]
    if missing := [token for token in special if token not in ids]:
        raise ValueError(f"it has no {missing[0]} token")
    lines = merges.read_text(encoding="utf-8").splitlines()
    pipeline = new_pipeline(
        bpe_model(ids, [line.split(" ") for line in lines if line and not line.startswith("#version")]),
        pre_tokenizer=byte_level(add_prefix_space=bool(settings.get("add_prefix_space"))),
        post_processor=bos_eos_processor(ids),
        decoder=byte_level(),
    )
    _add_declared_tokens(pipeline, path, settings, [*special, "<mask>"])
    return pipeline


def _add_declared_tokens(pipeline: Pipeline, path: Path, settings: dict[str, Any], defaults: list[str]) -> None:
    """Add the tokens that the files beside `path` declare, with their ids and flags, and then the other `defaults`."""
    numbered = {int(id_): entry for id_, entry in settings.get("added_tokens_decoder", {}).items()}
    special = []
    if not numbered:  # Older versions of `transformers` spread the same facts over three files.
        added_ids = read_json_beside(path, "added_tokens.json")
        numbered = {id_: {"content": content} for content, id_ in added_ids.items()}
        roles = settings | read_json_beside(path, "special_tokens_map.json")
        special = [entry for role, entry in roles.items() if role.endswith("_token") and isinstance(entry, str | dict)]
        special += roles.get("additional_special_tokens") or roles.get("extra_special_tokens") or []
    add_tokens(pipeline, [_added_token(entry, entry.get("special", False)) for _, entry in sorted(numbered.items())])
    ids = vocabulary_of(pipeline)
    for id_, entry in sorted(numbered.items()):
        if ids[entry["content"]] != id_:
            raise ValueError(f"the added token {entry['content']} has the id {id_}, which is not the next free one")
    already_special = {token["content"] for token in pipeline["added_tokens"] if token["special"]}
    tokens = []
    for entry in [*special, *defaults]:
        if isinstance(entry, dict) or entry not in already_special:  # A bare name keeps the flags that the token has.
            tokens.append(_added_token(entry if isinstance(entry, dict) else {"content": entry}, True))
            already_special.add(tokens[-1]["content"])
    add_tokens(pipeline, tokens)


def _added_token(entry: dict[str, Any], special: bool) -> dict[str, Any]:
    return added_token(entry["content"], special, **{key: entry[key] for key in _TOKEN_FLAGS if key in entry})
