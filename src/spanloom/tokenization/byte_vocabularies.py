"""Loads the two vocabularies of bytes that ship no tokenizer.json: ByT5's, which has no file, and byte-level BPE."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from spanloom.tokenization.tokenizer_config import CONFIG_FILE, read_json_beside, read_settings
from spanloom.tokenization.vocabulary_files import END, PAD, UNKNOWN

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


def load_bytes(path: Path, settings: dict[str, Any]) -> Tokenizer:
    """Build the tokenizer in which a byte's id is its value plus 3. `path` is the file that `settings` come from."""
    pieces = [PAD, END, UNKNOWN, *_byte_pieces()[: -len(GAP_TOKENS)], *reversed(GAP_TOKENS)]
    backend = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    # Bytes that form no character are dropped. The first step has turned them into U+FFFD.
    backend.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Replace("\ufffd", "")])
    backend.add_special_tokens([AddedToken(token, lstrip=True, rstrip=True) for token in (PAD, END, UNKNOWN)])
    backend.add_special_tokens(GAP_TOKENS)
    extra_ids = [f"<extra_id_{number}>" for number in range(settings.get("extra_ids", _BYTE_EXTRA_IDS))]
    _add_declared_tokens(backend, path, settings, extra_ids)
    return backend


def load_byte_level_bpe(path: Path, settings: dict[str, Any]) -> Tokenizer:
    """Load the vocab.json at `path` and the merges.txt beside it, as a tokenizer that wraps a text in <s> and </s>."""
    if (name := settings.get("tokenizer_class")) and name not in _BPE_CLASSES:
        raise ValueError(f"it is made for the class {name}, which needs a tokenizer.json")
    merges = path.with_name("merges.txt")
    if not merges.is_file():
        raise ValueError(f"there is no {merges.name} beside it")
    backend = Tokenizer(models.BPE.from_file(str(path), str(merges)))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    backend.decoder = decoders.ByteLevel()
    special = ["<s>", PAD, END, UNKNOWN]
    if missing := [token for token in special if backend.token_to_id(token) is None]:
        raise ValueError(f"it has no {missing[0]} token")
    _add_declared_tokens(backend, path, settings, [*special, "<mask>"])
    backend.post_processor = processors.RobertaProcessing(*((t, backend.token_to_id(t)) for t in (END, "<s>")))
    return backend


def _byte_pieces() -> list[str]:
    """Return the character that stands for each byte in `ByteLevel`: itself if it is printable, or one from U+0100."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    substitutes = (piece for piece in alphabet if ord(piece) > 0xFF)
    return [chr(byte) if chr(byte) in alphabet else next(substitutes) for byte in range(256)]


def _add_declared_tokens(backend: Tokenizer, path: Path, settings: dict[str, Any], defaults: list[str]) -> None:
    """Add the tokens that the files beside `path` declare, with their ids and flags, and then the other `defaults`."""
    numbered = {int(id_): entry for id_, entry in settings.get("added_tokens_decoder", {}).items()}
    special = []
    if not numbered:  # Older versions of `transformers` spread the same facts over three files.
        added_ids = read_json_beside(path, "added_tokens.json")
        numbered = {id_: {"content": content} for content, id_ in added_ids.items()}
        roles = settings | read_json_beside(path, "special_tokens_map.json")
        special = [entry for role, entry in roles.items() if role.endswith("_token") and isinstance(entry, str | dict)]
        special += roles.get("additional_special_tokens") or roles.get("extra_special_tokens") or []
    for id_, entry in sorted(numbered.items()):
        backend.add_tokens([_added_token(entry, entry.get("special", False))])
        if backend.token_to_id(entry["content"]) != id_:
            raise ValueError(f"the added token {entry['content']} has the id {id_}, which is not the next free one")
    for entry in [*special, *defaults]:
        content = entry if isinstance(entry, str) else entry["content"]
        is_special = any(t.content == content and t.special for t in backend.get_added_tokens_decoder().values())
        if isinstance(entry, dict) or not is_special:  # A bare name keeps the flags that the token has.
            backend.add_tokens([_added_token(entry if isinstance(entry, dict) else {"content": entry}, True)])


def _added_token(entry: dict[str, Any], special: bool) -> AddedToken:
    return AddedToken(entry["content"], special=special, **{key: entry[key] for key in _TOKEN_FLAGS if key in entry})
