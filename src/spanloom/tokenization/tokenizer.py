"""The tokenizer that training, evaluation and export share."""

import hashlib
import json
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import regex

from spanloom.errors import InputError
from spanloom.storage.files import read_json, write_json
from spanloom.tokenization.backends import EncodedText, NormalizerStep, load_backend
from spanloom.tokenization.byte_vocabularies import (
    BYTE_SENTINEL_IDS,
    GAP_TOKENS,
    declares_bytes,
    load_byte_level_bpe,
    load_bytes,
)
from spanloom.tokenization.normalizers import CHARACTER_RULES, steps_of_rules
from spanloom.tokenization.pipelines import (
    Pipeline,
    add_tokens,
    added_token,
    pair_template,
    pieces_of,
    replace,
    sequence,
    splits_at_spaces,
    steps_of,
    template_processor,
    to_json,
    tokenizing_parts,
    vocabulary_of,
)
from spanloom.tokenization.tokenizer_config import CONFIG_FILE, read_settings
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

log = logging.getLogger(__name__)
_LAYOUT_CHARACTERS = ("\t", "\n")
# Matches a piece that can continue a word: it starts with a word character of a script that has spaces.
_WORD_PART = regex.compile(r"(?![\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}])[\w\ufffd]")
FILES = ("tokenizer.json", "spiece.model", "spm.model", "vocab.txt", "vocab.json")  # in order of preference
_READERS = {".json": load_tokenizer_json, ".txt": load_piece_list, ".vocab": load_piece_list}  # or SentencePiece
_VOCABULARY_MULTIPLE = 128  # Matmul kernels are fastest on such sizes.


class TokenizerSpec(NamedTuple):
    """A kind of tokenizer: its special tokens, and how they frame a text. Each model family declares one."""

    name: str
    special_tokens: dict[str, str]  # by their keys in tokenizer_config.json
    single: str  # the templates for one text and for two, in the syntax of `tokenizers`
    pair: str
    token_types: bool = False  # whether the model takes token_type_ids
    default_length: int = 512  # the default limit of an input, and the highest that is derived for a target
    default_span_length: float = 3.0  # the default mean length of a span in span corruption
    keeps_layout: bool = False  # whether a corpus keeps its line breaks as tokens

    def with_token_types(self) -> "TokenizerSpec":
        """Return the spec that gives type 1 to a pair's second text and to the token that ends it."""
        first, second = self.pair.replace(":1", "").split(" $B ")
        return self._replace(pair=f"{first} $B:1 {second}:1", token_types=True)


_UNIGRAM_TOKENS = {"pad_token": PAD, "eos_token": END, "unk_token": UNKNOWN}
_BOS_EOS_TOKENS = _UNIGRAM_TOKENS | {"bos_token": "<s>", "cls_token": "<s>", "sep_token": END, "mask_token": "<mask>"}
UNIGRAM = TokenizerSpec("unigram", _UNIGRAM_TOKENS, f"$A {END}", f"$A {END} $B {END}")
WORDPIECE = TokenizerSpec("wordpiece", WORDPIECE_TOKENS, "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", True)
BOS_EOS = TokenizerSpec("<s> … </s>", _BOS_EOS_TOKENS, f"<s> $A {END}", f"<s> $A {END} {END} $B {END}")
# The same two frames with other special tokens, as ALBERT and MPNet have them.
CLS_SEP_UNIGRAM = WORDPIECE._replace(special_tokens=WORDPIECE_TOKENS | {"pad_token": PAD, "unk_token": UNKNOWN})
BOS_EOS_WORDPIECE = BOS_EOS._replace(special_tokens=_BOS_EOS_TOKENS | {"unk_token": "[UNK]"})
# These two are for encoder-decoders. The lengths for bytes are those of Xue et al. (2022).
BYTES = UNIGRAM._replace(name="bytes", default_length=1024, default_span_length=20.0, keeps_layout=True)
WRAPPED_BPE = BOS_EOS._replace(name="byte-level BPE", keeps_layout=True)
_GEMMA_TOKENS = _BOS_EOS_TOKENS | {
    "bos_token": "<bos>",
    "cls_token": "<bos>",
    "eos_token": "<eos>",
    "sep_token": "<eos>",
}
GEMMA = TokenizerSpec("<bos> … <eos>", _GEMMA_TOKENS, "<bos> $A <eos>", "<bos> $A <eos> $B <eos>")


class Tokenizer:
    """A `tokenizers` pipeline with the ids of its special tokens. For an encoder, `end_id` is the separator."""

    def __init__(self, pipeline: Pipeline, specs: Sequence[TokenizerSpec] = ()) -> None:
        """Use the first of the model family's `specs` that fits the vocabulary, or else infer one from the tokens."""
        vocabulary = vocabulary_of(pipeline)
        self.sentinel_ids = sorted(
            id_ for token, id_ in vocabulary.items() if SENTINEL.fullmatch(token) or token in GAP_TOKENS
        )
        self.is_wordpiece = pipeline["model"]["type"] == "WordPiece"
        self.is_byte_level = _is_byte_level(pipeline)
        first_token = pair_template(pipeline).split()[0]
        # MPNet's vocabulary also holds all of BERT's special tokens, so only its frame tells it apart.
        by_frame = [BOS_EOS_WORDPIECE] if self.is_wordpiece and first_token == "<s>" else []
        # Gemma's has <s> and </s> too, as HTML tags.
        by_frame += [GEMMA] if first_token == "<bos>" else []
        candidates = specs if self.sentinel_ids else [*specs, *by_frame, WORDPIECE, BOS_EOS, CLS_SEP_UNIGRAM]
        stated = _stated_spec(pipeline, vocabulary)
        if stated and (stated in specs or (self.sentinel_ids and not specs)):
            candidates = [stated, *candidates]
        matches = (spec for spec in candidates if set(spec.special_tokens.values()) <= vocabulary.keys())
        self.spec = next(matches, WORDPIECE if "[CLS]" in vocabulary and not self.sentinel_ids else UNIGRAM)
        self.special_tokens = self.spec.special_tokens
        for token in self.special_tokens.values():
            if token not in vocabulary:
                raise ValueError(f"it has no {token} token, so it is not a {self.spec.name} vocabulary")
        ids = {role: vocabulary[token] for role, token in self.special_tokens.items()}
        self.pad_id = ids["pad_token"]
        self.unknown_id = ids["unk_token"]
        self.end_id = vocabulary[self.spec.single.split()[-1]]
        self.start_id = ids.get("cls_token", -1)
        self.prefix_ids = [self.start_id] if self.start_id >= 0 else []  # what precedes a text
        self.mask_id = ids.get("mask_token", -1)
        self.separator_ids = [vocabulary[token] for token in self.spec.pair.split("$")[1].split()[1:]]  # from $A to $B
        self.special_ids = [*dict.fromkeys(ids.values()), *self.sentinel_ids]
        self.size = max(vocabulary.values()) + 1
        self.padded_size = math.ceil(self.size / _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE
        self.sentencepiece: bytes | None = None  # the SentencePiece model file, if `load` found one
        self.splits_at_spaces = splits_at_spaces(pipeline)
        # The tokens that are matched in the raw text, such as sentinels.
        self.added_ids = [token["id"] for token in pipeline["added_tokens"] if token["id"] != self.unknown_id]
        steps = steps_of(pipeline, "normalizer")
        # The names of the `--normalizer` rules that this tokenizer applies.
        self.rules = [name for name, needed in CHARACTER_RULES.items() if all(step in steps for step in needed)]
        self.normalize = NormalizerStep(pipeline["normalizer"])
        post_processor = template_processor(self.spec.single, self.spec.pair, vocabulary)
        self._pipeline_json = to_json(pipeline | {"post_processor": post_processor})
        self._backend = load_backend(self._pipeline_json)

    @classmethod
    def load(cls, path: Path, specs: Sequence[TokenizerSpec] = ()) -> "Tokenizer":
        """Load from a model's folder, from one of `FILES`, or from a .txt list of pieces."""
        files = vocabulary_files(path)
        if not files:
            expected = "tokenizer.json, spiece.model, vocab.txt, or vocab.json with merges.txt"
            raise InputError(f"{path} has no tokenizer: expected {expected}.")
        try:
            settings = read_settings(files[0])
            pipeline = _reader(files[0])(files[0], settings)
            stored_pair = pair_template(pipeline)
            tokenizer = cls(pipeline, specs)
            gives_types = "token_type_ids" in settings.get("model_input_names", ()) and ":1" in stored_pair
            if gives_types and tokenizer.spec == BOS_EOS:
                tokenizer = cls(pipeline, [BOS_EOS.with_token_types()])
            models = [file for file in files if file.suffix.lower() not in _READERS]
            tokenizer.sentencepiece = models[0].read_bytes() if models else None
        except Exception as error:  # Both `tokenizers` and `sentencepiece` raise bare exceptions.
            raise InputError(f"{files[0]} is not a tokenizer that can be read: {str(error).rstrip('.')}.") from None
        stored, used = (_sample_pair(template) for template in (stored_pair, tokenizer.spec.pair))
        if tokenizer.start_id >= 0 and stored not in ("a b", used):
            log.warning("%s joins two texts as `%s`, but Spanloom and its exports use `%s`.", files[0], stored, used)
        return tokenizer

    @cached_property
    def pieces(self) -> list[str]:
        """The token of each id."""
        return pieces_of(self.pipeline())

    @property
    def span_sentinel_ids(self) -> Sequence[int]:
        """The ids that mark the first, second and later gaps in span corruption."""
        return BYTE_SENTINEL_IDS if self.spec == BYTES else self.sentinel_ids[::-1]

    @property
    def gap_token(self) -> str:
        """How a text spells the first gap for a pre-trained encoder-decoder to fill."""
        return GAP_TOKENS[0] if self.spec == BYTES else "<extra_id_0>"

    @cached_property
    def begins_word(self) -> list[bool]:
        """Whether each id starts a word. Punctuation does, and so does every piece of a script without spaces."""
        if self.is_wordpiece:
            return [not piece.startswith("##") for piece in self.pieces]
        texts = self._backend.decode([[id_] for id_ in range(self.size)])
        pairs = zip(self.pieces, texts, strict=True)
        return [piece.startswith(("▁", "Ġ")) or not _WORD_PART.match(text) for piece, text in pairs]

    @property
    def folds_case(self) -> bool:
        return self.normalize("A") == "a"

    def pipeline(self) -> Pipeline:
        """Return a copy of the pipeline, to edit."""
        pipeline: Pipeline = json.loads(self._pipeline_json)
        return pipeline

    def with_rules(self, names: Sequence[str]) -> "Tokenizer":
        """Return a tokenizer that also applies these rules. A SentencePiece file can't hold them, and is dropped."""
        if set(names) <= set(self.rules):
            return self
        pipeline = self.pipeline()
        other_steps = steps_of(pipeline, "normalizer")[len(steps_of_rules(self.rules)) :]  # The rules come first.
        rules = [name for name in CHARACTER_RULES if name in names or name in self.rules]
        pipeline["normalizer"] = sequence("normalizer", [*steps_of_rules(rules), *other_steps])
        return Tokenizer(pipeline, [self.spec])

    def is_compatible_with(self, other: "Tokenizer") -> bool:
        """Return whether each id of `other` means the same here. Extending a vocabulary keeps that true."""
        # Equal vocabularies can still normalize differently, as in case folding, so a sample text is compared too.
        sample = "".join(other.pieces[::97]).replace("▁", " ").title()
        encodings = self.plain_ids([sample]) + other.plain_ids([sample])
        ids, other_ids = ([id_ for id_ in e if id_ != other.unknown_id and id_ < other.size] for e in encodings)
        return self.pieces[: other.size] == other.pieces and ids == other_ids and self.rules == other.rules

    def is_equivalent_to(self, other: "Tokenizer") -> bool:
        """Return whether both give every text the same ids. Their files, and so their fingerprints, may differ."""
        return self.spec == other.spec and tokenizing_parts(self.pipeline()) == tokenizing_parts(other.pipeline())

    def encode(self, texts: Sequence[str]) -> Sequence[EncodedText]:
        """Return ids and character offsets, without special tokens. Callers add those after truncation."""
        return self._backend.encode(list(texts))

    def plain_ids(self, texts: list[str]) -> list[list[int]]:
        """Return the ids that `encode` gives, but faster, since no offsets are computed."""
        return self._backend.plain_ids(texts)

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        """Return the text of each sequence. Special tokens are skipped, except for sentinels."""
        skipped = (self.pad_id, self.start_id, self.end_id, self.unknown_id, self.mask_id)
        kept = [[int(id_) for id_ in ids if id_ not in skipped and id_ < self.size] for ids in sequences]
        texts = self._backend.decode(kept)
        if self.spec == BYTES:  # `tokenizers` 1.x marks invalid bytes only after the step that drops those marks.
            texts = [text.replace("\ufffd", "") for text in texts]
        return [text.strip() for text in texts]

    def missing_characters(self, characters: Iterable[str]) -> list[str]:
        """Return the characters, in their normalized form, that the vocabulary has no token for."""
        distinct = set(characters)
        normalized = sorted(set("".join(map(self.normalize, distinct))))
        unknown = [c for c, ids in zip(normalized, self.plain_ids(normalized), strict=True) if self.unknown_id in ids]
        removed = [c for c in _LAYOUT_CHARACTERS if c not in self.decode(self.plain_ids([f"a{c}a"]))[0]]
        return unknown + [c for c in removed if c in distinct]

    def extended(self, characters: Sequence[str]) -> "Tokenizer":
        """Return a tokenizer with a new id for each of these missing `characters`. Every other text keeps its ids."""
        pipeline = self.pipeline()
        if pipeline["model"]["type"] != "Unigram" or self.spec.name != UNIGRAM.name:
            raise InputError("only an encoder-decoder's SentencePiece vocabulary can be extended, so remove the key.")
        # The characters become pieces. As added tokens they would split the text, and each would bring a new space.
        pieces = pipeline["model"]["vocab"]
        lowest_score = min(score for _, score in pieces)
        pieces += [[piece, lowest_score] for piece in self.pieces[len(pieces) :]]
        pieces += [[character, lowest_score] for character in characters]
        # Line breaks and tabs never reach the pieces. They must be added tokens, and decoding removes their new space.
        if layout := [character for character in characters if character in _LAYOUT_CHARACTERS]:
            add_tokens(pipeline, [added_token(character, normalized=False) for character in layout])
            steps = [*steps_of(pipeline, "decoder"), {"type": "Fuse"}, *(replace(f"{c} ", c) for c in layout)]
            pipeline["decoder"] = sequence("decoder", steps)
        return Tokenizer(pipeline, [self.spec])

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self._pipeline_json.encode()).hexdigest()

    def save(self, folder: Path, longest_input: int | None = None, token_types: bool | None = None) -> None:
        """Write the files that `transformers` reads. `token_types` says whether the model takes them, if known."""
        token_types = self.spec.token_types if token_types is None else token_types
        lacks_types = token_types and not self.spec.token_types
        saved = Tokenizer(self.pipeline(), [self.spec.with_token_types()]) if lacks_types else self
        (folder / "tokenizer.json").write_text(saved._pipeline_json, encoding="utf-8")
        if self.sentencepiece:  # Some tools read only this file.
            (folder / "spiece.model").write_bytes(self.sentencepiece)
        type_input = ["token_type_ids"] if token_types else []
        # A family's tokenizer class would rebuild the pipeline, and could give other ids. This one uses the file as is.
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", *type_input, "attention_mask"],
            "clean_up_tokenization_spaces": False,
        }
        limit = {"model_max_length": longest_input} if longest_input else {}
        write_json(folder / CONFIG_FILE, settings | self.special_tokens | limit)


def vocabulary_files(path: Path) -> list[Path]:
    """Return the files that a tokenizer can be read from, best first. For bytes that is the config which says so."""
    if not path.is_dir():
        return [path] if path.is_file() else []
    with suppress(ValueError, InputError):  # `load` reports bad settings, under the vocabulary's name.
        if declares_bytes(path):
            return [path / CONFIG_FILE]
    return [path / name for name in FILES if (path / name).is_file()]


def _reader(file: Path) -> Callable[[Path, dict[str, Any]], Pipeline]:
    if file.name == CONFIG_FILE and declares_bytes(file.parent):
        return load_bytes
    if file.name.lower() == "vocab.json" and not isinstance(read_json(file).get("model"), dict):
        return load_byte_level_bpe  # With a model, it would be a renamed pipeline.
    return _READERS.get(file.suffix.lower(), load_sentencepiece)


def _stated_spec(pipeline: Pipeline, vocabulary: dict[str, int]) -> TokenizerSpec | None:
    """Return the encoder-decoder's spec that the pipeline itself shows. Its special tokens alone would fit others."""
    if vocabulary.get(GAP_TOKENS[0]) == BYTE_SENTINEL_IDS[0]:
        return BYTES
    return WRAPPED_BPE if _is_byte_level(pipeline) and pair_template(pipeline).startswith("<s> ") else None


def _is_byte_level(pipeline: Pipeline) -> bool:
    return [step["type"] for step in steps_of(pipeline, "decoder")] == ["ByteLevel"]


def _sample_pair(template: str) -> str:
    """Return the texts "a" and "b" with the special tokens that a template puts around them."""
    return template.replace(":1", "").replace("$A", "a").replace("$B", "b")
