"""Training a vocabulary, and sampling the text for it."""

import json
import random

import pytest
import sentencepiece
import tokenizers
import transformers

import spanloom
from spanloom.errors import InputError
from spanloom.progress import SILENT
from spanloom.readers.corpus_files import find_corpus_files
from spanloom.readers.documents import ReadOptions
from spanloom.tokenization.tokenizer import Tokenizer
from spanloom.tokenization.vocabulary import sample_passages, train_wordpiece
from tests.helpers import prose, snapshot, write_files

ARABIC = "سأل سال مسؤول كَتَبَ الولد ذهب إلى المدرسة año ano में Cat cat"
UNUSUAL = ['{"n": 2}', "x < y", "i<=9", "你好 ☃", "<extra_id_0>, then", "a<extra_id_1>b", ARABIC]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    write_files(folder, {"a.txt": "\n".join(prose(300)), "b.txt": "".join(f"{ARABIC} {n}\n" for n in range(40))})
    return folder


def test_a_unigram_vocabulary_has_t5_ids_loses_no_character_and_matches_other_libraries(text, tmp_path):
    result = spanloom.train_tokenizer(text, size=350, out=tmp_path / "a")
    tokenizer = Tokenizer.load(tmp_path / "a")
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path / "a")
    assert (tokenizer.pad_id, tokenizer.end_id, tokenizer.unknown_id, result["size"]) == (0, 1, 2, 450)
    assert tokenizer.sentinel_ids == list(range(350, 450)) and reference.convert_tokens_to_ids("<extra_id_0>") == 449
    ids = [[*encoding.ids, 1] for encoding in tokenizer.encode(UNUSUAL)]
    assert reference(UNUSUAL).input_ids == ids and tokenizer.decode(ids[:4] + ids[-1:]) == UNUSUAL[:4] + UNUSUAL[-1:]
    processor = sentencepiece.SentencePieceProcessor(str(tmp_path / "a/spiece.model"))
    assert processor.encode(UNUSUAL[:4], add_eos=True) == ids[:4]
    assert 1 <= result["held_out"]["tokens_per_word"] < 3 and result["held_out"]["unknown_percent"] == 0
    spanloom.train_tokenizer(sorted(text.iterdir(), reverse=True), size=350, out=tmp_path / "b")
    assert sorted(snapshot(tmp_path / "a").values()) == sorted(snapshot(tmp_path / "b").values())


def test_a_wordpiece_vocabulary_has_bert_ids_and_keeps_case_and_accents_by_default(text, tmp_path, tiny_model):
    def train(name, **options):
        spanloom.train_tokenizer(text, kind="wordpiece", size=220, out=tmp_path / name, **options)
        return Tokenizer.load(tmp_path / name)

    tokenizer = train("a")
    words = ARABIC.split()
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path / "a")
    assert tokenizer.pieces[:5] == ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"] and tokenizer.size == 220
    ids = tokenizer.plain_ids(words)
    assert len(set(map(tuple, ids))) == len(words) and not any(1 in word_ids for word_ids in ids)
    pair = reference(words[0], words[1])
    assert pair.input_ids == [2, *ids[0], 3, *ids[1], 3]
    assert pair.token_type_ids == [0] * (len(ids[0]) + 2) + [1] * (len(ids[1]) + 1)
    assert train("b").fingerprint == tokenizer.fingerprint
    for options, first, second in (({"lowercase": True}, "Cat", "cat"), ({"strip_accents": True}, "año", "ano")):
        folding = train(first, **options)
        assert folding.plain_ids([first]) == folding.plain_ids([second])
        assert len(set(map(tuple, folding.plain_ids(words)))) >= len(words) - 2
    assert Tokenizer.load(tmp_path / "Cat").plain_ids(["año"]) != Tokenizer.load(tmp_path / "Cat").plain_ids(["ano"])


def test_the_sample_is_bounded_seeded_and_drawn_from_the_whole_file(tmp_path):
    lines = [f"line {n} of plain text" for n in range(9000)] + [f"سطر {n} من نص" for n in range(1000)]
    write_files(tmp_path, {"a.txt": "\n".join(lines)})
    first, again, other = (
        sample_passages(find_corpus_files([str(tmp_path)]), ReadOptions(), 10_000, seed, SILENT)[0]
        for seed in (0, 0, 1)
    )
    assert 9900 < sum(len(line.encode()) for line in first) <= 10_000 and first == again != other
    assert 0.05 < sum("سطر" in line for line in first) / len(first) < 0.15


def test_no_long_line_is_lost(tmp_path):
    generator = random.Random(0)
    lines = [" ".join("".join(generator.choices("ابتثج", k=6)) for _ in range(900)) for _ in range(5)]
    lines.append("".join(generator.choices("你好世界", k=5000)))
    write_files(tmp_path, {"a.txt": "\n".join(lines)})
    passages, bytes_read = sample_passages(find_corpus_files([str(tmp_path)]), ReadOptions(), 10**6, 0, SILENT)
    assert sorted("".join(passages).replace(" ", "")) == sorted("".join(lines).replace(" ", ""))
    assert max(len(passage.encode()) for passage in passages) <= 4192
    assert bytes_read == sum(len(passage.encode()) for passage in passages)


def test_an_unsuitable_size_is_explained_and_leaves_no_files(text, tmp_path):
    with pytest.raises(InputError, match=r"too little text for 32,000 pieces.* --size (\d+)") as error:
        spanloom.train_tokenizer(text, out=tmp_path / "a")
    for kind in ("unigram", "wordpiece"):
        with pytest.raises(InputError, match=r"need --size \d+ or more"):
            spanloom.train_tokenizer(text, kind=kind, size=50, out=tmp_path / "a")
    assert not list(tmp_path.iterdir())
    spanloom.train_tokenizer(text, size=int(str(error.value).split()[-1][:-1]), out=tmp_path / "a")


def test_wordpiece_learns_the_tokens_that_the_trainer_of_tokenizers_learns():
    passages = [*prose(300), *UNUSUAL * 3, "aaaaaaa abababab aaaa!"] * 2
    pieces = train_wordpiece(passages, 600, False, False).pieces
    characters = [piece for piece in pieces[5:] if len(piece.removeprefix("##")) == 1]
    reference = tokenizers.BertWordPieceTokenizer(lowercase=False, strip_accents=False)
    reference.train_from_iterator(passages, 600, special_tokens=[*pieces[:5], *characters], show_progress=False)
    assert len(pieces) > len(characters) + 100
    assert sorted(reference.get_vocab(), key=reference.token_to_id) == pieces


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_corpus_goes_on_if_its_tokenizer_is_spelled_in_other_bytes(scheme, tiny_model, tmp_path, monkeypatch):
    def build():
        out = f"{scheme}{tmp_path}/corpus"
        return spanloom.build_corpus(tmp_path / "text.txt", tokenizer=tiny_model, out=out, workers=1)

    def as_the_library_writes(pipeline):
        return tokenizers.Tokenizer.from_str(json.dumps(pipeline)).to_str(pretty=True)

    write_files(tmp_path, {"text.txt": "\n".join(prose(50))})
    with monkeypatch.context() as patch:
        patch.setattr("spanloom.tokenization.tokenizer.to_json", as_the_library_writes)
        patch.setenv("SPANLOOM_CACHE", str(tmp_path / "another machine"))
        first = build()
    before = snapshot(tmp_path / "corpus")
    assert build() == first
    assert snapshot(tmp_path / "corpus") == before


def test_a_corpus_refuses_a_tokenizer_that_differs_only_in_its_normalizer(tiny_bert, tmp_path):
    write_files(tmp_path, {"text.txt": "\n".join(prose(50))})
    spanloom.build_corpus(tmp_path / "text.txt", tokenizer=tiny_bert, out=tmp_path / "corpus", workers=1)
    pipeline = Tokenizer.load(tiny_bert).pipeline()
    pipeline["normalizer"]["strip_accents"] = True
    (tmp_path / "tokenizer.json").write_text(json.dumps(pipeline))
    with pytest.raises(InputError, match="differs in tokenizer"):
        spanloom.build_corpus(tmp_path / "text.txt", tokenizer=tmp_path / "tokenizer.json", out=tmp_path / "corpus")
