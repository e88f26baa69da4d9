"""The one encoder that training, evaluation and export share."""

import hashlib
import json
import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import regex
import tokenizers
from tokenizers import decoders, normalizers, processors

from spanloom.errors import InputError
from spanloom.storage.files import write_json
from spanloom.tokenization.normalizers import CHARACTER_RULES, build_rules, rules_as_json
from spanloom.tokenization.vocabulary_files import (
    END,
    PAD,
    SENTINEL,
    UNKNOWN,
    WORDPIECE_TOKENS,
    load_piece_list,
    load_sentencepiece,
    load_tokenizer_json,
)

_LAYOUT = ("\t", "\n")
_CONTINUES = regex.compile(r"(?![\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}])[\w\ufffd]")
FILES = ("tokenizer.json", "spiece.model", "vocab.txt")  # in order of preference
_VOCABULARY_MULTIPLE = 128  # Matmul kernels are fastest on such sizes.


class TokenizerSpec(NamedTuple):
    """A kind of tokenizer: its special tokens, and how they frame a text. Each model family states its own."""

    name: str
    special_tokens: dict[str, str]  # by their keys in tokenizer_config.json
    single: str  # the templates for one text and for two, in the syntax of `tokenizers`
    pair: str
    token_types: bool = False  # the model takes token_type_ids


_UNIGRAM_TOKENS = {"pad_token": PAD, "eos_token": END, "unk_token": UNKNOWN}
_BOS_EOS_TOKENS = _UNIGRAM_TOKENS | {"bos_token": "<s>", "cls_token": "<s>", "sep_token": END, "mask_token": "<mask>"}
UNIGRAM = TokenizerSpec("unigram", _UNIGRAM_TOKENS, f"$A {END}", f"$A {END} $B {END}")
WORDPIECE = TokenizerSpec(
    "wordpiece", WORDPIECE_TOKENS, "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", token_types=True
)
BOS_EOS = TokenizerSpec("<s> … </s>", _BOS_EOS_TOKENS, f"<s> $A {END}", f"<s> $A {END} {END} $B {END}")


class Tokenizer:
    """A `tokenizers` pipeline with its special ids. For an encoder, `end_id` is the separator."""

    def __init__(
        self, backend: tokenizers.Tokenizer, specs: Sequence[TokenizerSpec] = (), sentencepiece_file: Path | None = None
    ) -> None:
        """`specs` are those that the model's family accepts. A vocabulary without a model is known by its tokens."""
        vocabulary: dict[str, int] = backend.get_vocab()
        self.sentinel_ids = sorted(id_ for token, id_ in vocabulary.items() if SENTINEL.fullmatch(token))
        candidates = [*specs, *([UNIGRAM] if self.sentinel_ids else [WORDPIECE, BOS_EOS])]
        candidates.append(WORDPIECE if "[CLS]" in vocabulary and not self.sentinel_ids else UNIGRAM)
        self.spec = next((s for s in candidates if {*s.special_tokens.values()} <= vocabulary.keys()), candidates[-1])
        self.special_tokens = self.spec.special_tokens
        for token in self.special_tokens.values():
            if token not in vocabulary:
                raise ValueError(f"it has no {token} token, so it is not a {self.spec.name} vocabulary")
        ids = {role: vocabulary[token] for role, token in self.special_tokens.items()}
        self.pad_id = ids["pad_token"]
        self.unknown_id = ids["unk_token"]
        self.end_id = vocabulary[self.spec.single.split()[-1]]
        self.start_id = ids.get("cls_token", -1)
        self.mask_id = ids.get("mask_token", -1)
        self.separator_ids = [vocabulary[token] for token in self.spec.pair.split("$")[1].split()[1:]]
        self.special_ids = [*dict.fromkeys(ids.values()), *self.sentinel_ids]
        self.size = max(vocabulary.values()) + 1
        self.padded_size = math.ceil(self.size / _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE
        self.is_byte_level = isinstance(backend.decoder, decoders.ByteLevel)
        backend.no_truncation()  # A saved tokenizer remembers the last call's truncation and padding.
        backend.no_padding()
        used = [(token, vocabulary[token]) for token in self.spec.single.split() if token != "$A"]
        backend.post_processor = processors.TemplateProcessing(self.spec.single, self.spec.pair, used)
        self._backend = backend
        self.sentencepiece = sentencepiece_file.read_bytes() if sentencepiece_file else None

    @classmethod
    def load(cls, path: Path, specs: Sequence[TokenizerSpec] = ()) -> "Tokenizer":
        """Load from a folder with one of `FILES`, from such a file, or from a .txt list of pieces."""
        files = [file for file in ([path / name for name in FILES] if path.is_dir() else [path]) if file.is_file()]
        if not files:
            raise InputError(f"{path} has no tokenizer: expected tokenizer.json, spiece.model or vocab.txt.")
        readers = {".json": load_tokenizer_json, ".txt": load_piece_list, ".vocab": load_piece_list}
        try:
            backend = readers.get(files[0].suffix, load_sentencepiece)(files[0])
            return cls(backend, specs, next((file for file in files if file.suffix not in readers), None))
        except Exception as error:  # Both libraries raise bare exceptions.
            raise InputError(f"{files[0]} is not a tokenizer that can be read: {error}.") from None

    @cached_property
    def pieces(self) -> list[str]:
        """By id."""
        return [self._backend.id_to_token(id_) or "" for id_ in range(self.size)]

    @cached_property
    def begins_word(self) -> list[bool]:
        """By id. Punctuation is a word of its own, and so is a piece of a script that has no spaces."""
        if self.spec.name == WORDPIECE.name:
            return [not piece.startswith("##") for piece in self.pieces]
        texts = self._backend.decode_batch([[id_] for id_ in range(self.size)], skip_special_tokens=False)
        pairs = zip(self.pieces, texts, strict=True)
        return [piece.startswith(("▁", "Ġ")) or not _CONTINUES.match(text) for piece, text in pairs]

    @cached_property
    def rules(self) -> list[str]:
        """The steps of `--normalizer` that it applies."""
        stored = json.loads(self._backend.normalizer.__getstate__()) if self._backend.normalizer else {}
        steps = stored.get("normalizers", [])
        return [name for name in CHARACTER_RULES if all(rule in steps for rule in rules_as_json(name))]

    @property
    def folds_case(self) -> bool:
        return bool(self._backend.normalizer and self._backend.normalizer.normalize_str("A") == "a")

    def with_rules(self, names: Sequence[str]) -> "Tokenizer":
        """One that applies these steps too. SentencePiece's own file can't hold them, and is left behind."""
        if {*names} <= {*self.rules}:
            return self
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        own = [backend.normalizer] if backend.normalizer else []
        if self.rules:
            own = [backend.normalizer[at] for at in range(len(build_rules(self.rules)), len(backend.normalizer))]
        wanted = [name for name in CHARACTER_RULES if name in names or name in self.rules]
        backend.normalizer = normalizers.Sequence([*build_rules(wanted), *own])
        return Tokenizer(backend, [self.spec])

    def is_compatible_with(self, other: "Tokenizer") -> bool:
        """Whether each id of `other` means the same here. `tokenizer.add` keeps that true."""
        # The same pieces can still be reached through other rules, as for case.
        probe = ["".join(other.pieces[::97]).replace("▁", " ").title()]
        ours, theirs = (
            [id_ for id_ in own.encode(probe)[0].ids if other.unknown_id != id_ < other.size] for own in (self, other)
        )
        return self.pieces[: other.size] == other.pieces and ours == theirs and self.rules == other.rules

    def encode(self, texts: Sequence[str]) -> list[tokenizers.Encoding]:
        """Ids and character offsets, with no end token: that is added as an id, after any cut."""
        return list(self._backend.encode_batch(list(texts), add_special_tokens=False))

    def plain_ids(self, texts: list[str]) -> list[list[int]]:
        """For raw text, which is read without offsets."""
        return [own.ids for own in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        """Text without padding, end and unknown tokens. Sentinels stay."""
        silent = (self.pad_id, self.end_id, self.unknown_id)
        kept = [[int(id_) for id_ in ids if id_ not in silent and id_ < self.size] for ids in sequences]
        return [text.strip() for text in self._backend.decode_batch(kept, skip_special_tokens=False)]

    def missing_characters(self, characters: Iterable[str]) -> list[str]:
        """Those of `characters`, as they are after normalisation, that no token stands for."""
        normalizer, given = self._backend.normalizer, sorted(set(characters))
        normal = sorted({own for c in given for own in (normalizer.normalize_str(c) if normalizer else c)})
        unknown = [
            c for c, encoding in zip(normal, self.encode(normal), strict=True) if self.unknown_id in encoding.ids
        ]
        return unknown + [
            c for c in _LAYOUT if c in given and c not in self.decode([self.encode([f"a{c}a"])[0].ids])[0]
        ]

    def extended(self, characters: Sequence[str]) -> "Tokenizer":
        """With a new id for each of `characters`, which it lacks. Every other text keeps its ids."""
        document = json.loads(self._backend.to_str())
        if document["model"]["type"] != "Unigram" or self.spec.name != UNIGRAM.name:
            raise InputError(
                "only an encoder-decoder's SentencePiece vocabulary can be extended. For this model, remove the key."
            )
        # They become pieces. As added tokens they would split the text, and each bring a space that was not there.
        pieces = document["model"]["vocab"]
        rarest = min(score for _, score in pieces)
        pieces += [[self._backend.id_to_token(id_), rarest] for id_ in range(len(pieces), self.size)]
        pieces += [[character, rarest] for character in characters]
        backend = tokenizers.Tokenizer.from_str(json.dumps(document))
        # Line breaks and tabs never reach the pieces. They must be added tokens, whose space is taken back on decoding.
        if layout := [character for character in characters if character in _LAYOUT]:
            backend.add_tokens([tokenizers.AddedToken(character, normalized=False) for character in layout])
            steps = [backend.decoder, decoders.Fuse(), *(decoders.Replace(f"{c} ", c) for c in layout)]
            backend.decoder = decoders.Sequence(steps)
        return Tokenizer(backend, [self.spec])

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self._backend.to_str().encode()).hexdigest()

    def save(self, folder: Path, longest_input: int | None = None, spec: TokenizerSpec | None = None) -> None:
        token_types = (spec or self.spec).token_types
        (folder / "tokenizer.json").write_text(self._backend.to_str(), encoding="utf-8")
        if self.sentencepiece:  # For tools that read nothing else.
            (folder / "spiece.model").write_bytes(self.sentencepiece)
        # T5Tokenizer would rebuild the pipeline, and could then give other ids. This class takes the file as it is.
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", *(["token_type_ids"] if token_types else []), "attention_mask"],
            "clean_up_tokenization_spaces": False,
        }
        limit = {"model_max_length": longest_input} if longest_input else {}
        write_json(folder / "tokenizer_config.json", settings | self.special_tokens | limit)
