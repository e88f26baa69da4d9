from fractions import Fraction

import numpy as np
import pytest

import spanloom
from spanloom.corpus import building
from spanloom.corpus.folder import Corpus
from spanloom.tasks.corpus_settings import MaskedSettings
from spanloom.tasks.examples import row_key
from spanloom.tasks.masked_lm import MaskedLmExamples
from tests.helpers import prose


def masked(folder, split="train", **keys):
    settings = MaskedSettings(**{"corpus": str(folder), "input_length": 48, "next_sentence": True} | keys)
    return MaskedLmExamples(settings.open(), split, settings)


def corpus_of(texts, tokenizer, folder, **options):
    (folder / "text.txt").write_text("\n\n".join(texts))
    spanloom.build_corpus(folder / "text.txt", tokenizer=tokenizer, documents="paragraph", out=folder / "c", **options)
    return folder / "c"


def restored(example):
    ids, picks = example.input.copy(), example.head_targets["masked_lm"]
    ids[picks.positions] = picks.labels
    return ids


@pytest.fixture(scope="module")
def articles(tmp_path_factory, tiny_bert):
    """Documents of many sentences."""
    texts = prose(1200)
    return corpus_of(
        [" ".join(texts[at : at + 6]) for at in range(0, 1200, 6)], tiny_bert, tmp_path_factory.mktemp("a")
    )


def test_shares_are_those_of_bert(articles):
    data, tokenizer = masked(articles, input_length=128), Corpus(articles).tokenizer
    examples = [data.example(row % len(data), row // len(data)) for row in range(4000)]
    shown = np.concatenate([e.input[e.head_targets["masked_lm"].positions] for e in examples])
    answers = np.concatenate([e.head_targets["masked_lm"].labels for e in examples])
    assert len(answers) / sum(len(e.input) for e in examples) == pytest.approx(0.15, abs=0.005)
    assert (shown == tokenizer.mask_id).mean() == pytest.approx(0.8, abs=0.01)
    assert (shown == answers).mean() == pytest.approx(0.1, abs=0.01)
    assert not {*answers, *shown[shown != tokenizer.mask_id]} & {*tokenizer.special_ids}
    assert np.mean([e.head_targets["next_sentence"].labels[0] for e in examples]) == pytest.approx(0.5, abs=0.03)
    assert max(len(e.input) for e in examples) == data.longest[0] == 128
    assert max(e.output_length for e in examples) == data.longest[1] == 19


@pytest.mark.parametrize("share", [0, 0.1, 0.5])
def test_the_share_of_short_sequences(articles, share):
    data, full = (
        masked(articles, input_length=128, short_seq_prob=share),
        masked(articles, input_length=128, short_seq_prob=0),
    )
    rows = np.arange(3000)
    lengths, usual = (own.input_lengths(rows % len(data), rows // len(data)) for own in (data, full))
    assert 0.6 * share <= (lengths < usual).mean() <= share + 0.02
    assert lengths[:50].tolist() == [len(data.example(row, 0).input) for row in range(50)]


def test_a_true_pair_is_consecutive_and_a_random_one_is_from_another_document_of_its_split(bert_corpus):
    corpus = Corpus(bert_corpus)
    tokenizer, documents, sentences = corpus.tokenizer, corpus.document_ends(0), {0, *corpus.sentence_ends(0).tolist()}
    for split in ("train", "validation"):
        data, (stretch,) = masked(bert_corpus, split, input_length=500), corpus.stretches(split)
        for row in range(len(data)):
            ((first, second), is_random), example = data.segments(row, row_key(7, row)), data.example(row, 7)
            is_single = not any(first.start < end < documents[documents > first.start][0] for end in sentences)
            assert first.start in sentences and (is_single or {first.end, second.start, second.end} <= sentences)
            assert first.start in stretch.tokens and second.start in stretch.tokens
            owners = documents.searchsorted([first.start, first.end - 1, second.start, second.end - 1], side="right")
            assert owners[0] == owners[1] and owners[2] == owners[3] and (owners[0] != owners[2]) == is_random
            assert is_random or first.end == second.start
            a, b = (corpus.tokens(0)[own.start : own.end].tolist() for own in (first, second))
            assert restored(example).tolist() == [tokenizer.start_id, *a, tokenizer.end_id, *b, tokenizer.end_id]
            assert example.second_length == len(b) + 1 and example.head_targets["next_sentence"].labels == [is_random]


@pytest.mark.parametrize("family", ["tiny_bert", "tiny_roberta"])
@pytest.mark.parametrize("whole_word", [True, False])
def test_the_pieces_of_a_word_are_chosen_together(family, whole_word, request, tmp_path):
    folder = corpus_of(prose(150), request.getfixturevalue(family), tmp_path)
    data, tokenizer = masked(folder, whole_word=whole_word, next_sentence=False), Corpus(folder).tokenizer
    parted = 0
    for row in range(len(data)):
        ids, chosen = restored(example := data.example(row, 0)), {*example.head_targets["masked_lm"].positions}
        pieces = [tokenizer.pieces[id_] for id_ in ids]
        inner = [
            at
            for at in range(2, len(ids) - 1)
            if (pieces[at].startswith("##") if family == "tiny_bert" else pieces[at].isalpha() and pieces[at][0] != "Ġ")
        ]
        parted += len(ids) > 30 and any((at in chosen) != (at - 1 in chosen) for at in inner)
    assert (parted == 0) if whole_word else parted > 20


def test_a_single_word_always_has_a_target_and_the_cap_holds(tiny_bert, articles, tmp_path):
    data = masked(corpus_of(["elelele"], tiny_bert, tmp_path, held_out=0), next_sentence=False, input_length=16)
    for seed in range(1000):
        positions = (example := data.example(0, seed)).head_targets["masked_lm"].positions
        assert len(positions) and positions.min() > 0 and positions.max() < len(example.input) - 1
    capped = masked(articles, input_length=128, max_predictions=5)
    assert max(capped.example(row, 0).output_length for row in range(100)) == capped.longest[1] == 5


@pytest.mark.parametrize("keys", [{}, {"next_sentence": False}, {"next_sentence": False, "documents": "joined"}])
def test_text_without_punctuation_is_covered_and_noise_changes_with_the_epoch(tiny_bert, tmp_path, keys):
    folder = corpus_of(
        [text.replace(".", "").replace("\n", " ") * 9 for text in prose(12)], tiny_bert, tmp_path, held_out=0
    )
    data = masked(folder, **keys)
    seen = np.zeros(data.tokens, bool)
    for row, noise in np.ndindex(len(data), 12):
        for own in data.segments(row, row_key(noise, row))[0]:
            seen[own.start : own.end] = True
    assert seen.mean() > 0.97
    if not keys:  # Sentences longer than a window keep the balance too.
        assert np.mean([data.segments(at % len(data), at)[1] for at in range(3000)]) == pytest.approx(0.5, abs=0.03)
    assert data.example(3, 0).input.tolist() == data.example(3, 0).input.tolist() != data.example(3, 1).input.tolist()


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_fractions_nest_and_share_their_held_out_part(tiny_bert, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(building, "SMALLEST_SHARD", 20_000)
    folder = corpus_of(prose(800), tiny_bert, tmp_path, workers=1)

    def documents(fraction, split="train", seed=seed):
        stretches = Corpus(folder, fraction, seed).stretches(split)
        return {(own.shard, document) for own in stretches for document in own.documents}

    whole = larger = documents(Fraction(1))
    assert len({shard for shard, _ in whole}) > 2
    for fraction in (Fraction(1, 2**power) for power in range(1, 5)):
        part = documents(fraction)
        assert part < larger and len(part) == pytest.approx(fraction * len(whole), abs=4)
        assert part != documents(fraction, seed=seed + 1)
        assert documents(fraction, "validation") == documents(Fraction(1), "validation")
        larger = part
    data, ends = masked(folder, fraction="1/16", split_seed=seed), Corpus(folder).document_ends
    used = (own for row in range(len(data)) for own in data.segments(row, row)[0])
    assert {(own.shard, int(ends(own.shard).searchsorted(own.start, side="right"))) for own in used} == larger


@pytest.mark.parametrize("text", ["1/8", "0.125", "12.5%", "2 / 16", 0.125])
def test_a_fraction_in_any_spelling(text):
    assert MaskedSettings(corpus="", fraction=text).fraction == "1/8"


@pytest.mark.parametrize("text", ["0", "9/8", "1/0", "half", "nan", "1e999", "-1/2"])
def test_what_is_no_fraction(text):
    with pytest.raises(ValueError, match="write a share"):
        MaskedSettings(corpus="", fraction=text)
