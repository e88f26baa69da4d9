import random

import pytest
import sentencepiece
import transformers

import spanloom
from spanloom.errors import InputError
from spanloom.progress import SILENT
from spanloom.readers.documents import Reading
from spanloom.readers.inputs import find_inputs
from spanloom.tokenization.tokenizer import Tokenizer
from spanloom.tokenization.vocabulary import sample
from tests.helpers import prose, snapshot, write_files

ARABIC = "سأل سال مسؤول كَتَبَ الولد ذهب إلى المدرسة año ano में Cat cat"
ODD = ['{"n": 2}', "x < y", "i<=9", "你好 ☃", "<extra_id_0>, then", "a<extra_id_1>b", ARABIC]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    write_files(folder, {"a.txt": "\n".join(prose(300)), "b.txt": "".join(f"{ARABIC} {n}\n" for n in range(40))})
    return folder


def test_a_unigram_vocabulary_has_t5_s_ids_loses_no_character_and_is_the_same_elsewhere(text, tmp_path):
    result = spanloom.train_tokenizer(text, size=350, out=tmp_path / "a")
    tokenizer, theirs = Tokenizer.load(tmp_path / "a"), transformers.AutoTokenizer.from_pretrained(tmp_path / "a")
    assert (tokenizer.pad_id, tokenizer.end_id, tokenizer.unknown_id, result["size"]) == (0, 1, 2, 450)
    assert tokenizer.sentinel_ids == list(range(350, 450)) and theirs.convert_tokens_to_ids("<extra_id_0>") == 449
    ids = [[*encoding.ids, 1] for encoding in tokenizer.encode(ODD)]
    assert theirs(ODD).input_ids == ids and tokenizer.decode(ids[:4] + ids[-1:]) == ODD[:4] + ODD[-1:]
    assert (
        sentencepiece.SentencePieceProcessor(str(tmp_path / "a/spiece.model")).encode(ODD[:4], add_eos=True) == ids[:4]
    )
    assert 1 <= result["held_out"]["tokens_per_word"] < 3 and result["held_out"]["unknown_percent"] == 0
    spanloom.train_tokenizer(sorted(text.iterdir(), reverse=True), size=350, out=tmp_path / "b")
    assert sorted(snapshot(tmp_path / "a").values()) == sorted(snapshot(tmp_path / "b").values())


def test_a_wordpiece_vocabulary_has_bert_s_ids_and_keeps_case_and_marks_unless_asked(text, tmp_path, tiny_model):
    def loaded(name, **keys):
        spanloom.train_tokenizer(text, kind="wordpiece", size=220, out=tmp_path / name, **keys)
        return Tokenizer.load(tmp_path / name)

    tokenizer, words = loaded("a"), ARABIC.split()
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "a")
    assert tokenizer.pieces[:5] == ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"] and tokenizer.size == 220
    ids = tokenizer.plain_ids(words)
    assert len(set(map(tuple, ids))) == len(words) and not any(1 in own for own in ids)
    pair = theirs(words[0], words[1])
    assert pair.input_ids == [2, *ids[0], 3, *ids[1], 3] and pair.token_type_ids == [0] * (len(ids[0]) + 2) + [1] * (
        len(ids[1]) + 1
    )
    assert loaded("b").fingerprint == tokenizer.fingerprint
    for keys, first, second in (({"lowercase": True}, "Cat", "cat"), ({"strip_accents": True}, "año", "ano")):
        own = loaded(first, **keys)
        assert (
            own.plain_ids([first]) == own.plain_ids([second])
            and len({*map(tuple, own.plain_ids(words))}) >= len(words) - 2
        )
    assert Tokenizer.load(tmp_path / "Cat").plain_ids(["año"]) != Tokenizer.load(tmp_path / "Cat").plain_ids(["ano"])


def test_the_sample_is_bounded_seeded_and_from_the_end_too(tmp_path):
    lines = [f"line {n} of plain text" for n in range(9000)] + [f"سطر {n} من نص" for n in range(1000)]
    write_files(tmp_path, {"a.txt": "\n".join(lines)})
    first, again, other = (
        sample(find_inputs([str(tmp_path)]), Reading(), 10_000, seed, SILENT)[0] for seed in (0, 0, 1)
    )
    assert 9900 < sum(len(line.encode()) for line in first) <= 10_000 and first == again != other
    assert 0.05 < sum("سطر" in line for line in first) / len(first) < 0.15


def test_no_long_line_is_lost(tmp_path):
    generator = random.Random(0)
    lines = [" ".join("".join(generator.choices("ابتثج", k=6)) for _ in range(900)) for _ in range(5)]
    lines.append("".join(generator.choices("你好世界", k=5000)))
    write_files(tmp_path, {"a.txt": "\n".join(lines)})
    passages, read = sample(find_inputs([str(tmp_path)]), Reading(), 10**6, 0, SILENT)
    assert sorted("".join(passages).replace(" ", "")) == sorted("".join(lines).replace(" ", ""))
    assert max(len(passage.encode()) for passage in passages) <= 4192 and read == sum(len(p.encode()) for p in passages)


def test_a_size_that_does_not_suit_the_text_is_explained_and_leaves_nothing(text, tmp_path):
    with pytest.raises(InputError, match=r"too little for 32,000 pieces.* --size (\d+)") as error:
        spanloom.train_tokenizer(text, out=tmp_path / "a")
    for kind in ("unigram", "wordpiece"):
        with pytest.raises(InputError, match=r"need --size \d+ or more"):
            spanloom.train_tokenizer(text, kind=kind, size=50, out=tmp_path / "a")
    assert not list(tmp_path.iterdir())
    spanloom.train_tokenizer(text, size=int(str(error.value).split()[-1][:-1]), out=tmp_path / "a")
