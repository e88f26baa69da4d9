from fractions import Fraction

import numpy as np
import pytest

import spanloom
from spanloom.corpus import building
from spanloom.corpus.folder import Corpus
from spanloom.tasks.corpus_settings import MaskedLmSettings
from spanloom.tasks.examples import example_seed
from spanloom.tasks.masked_lm import MaskedLmExamples
from tests.helpers import prose


def masked_lm(folder, split="train", **overrides):
    settings = MaskedLmSettings(**{"corpus": str(folder), "input_length": 48, "next_sentence": True} | overrides)
    return MaskedLmExamples(settings.open(), split, settings)


def build_corpus(texts, tokenizer, folder, **options):
    (folder / "text.txt").write_text("\n\n".join(texts))
    spanloom.build_corpus(folder / "text.txt", tokenizer=tokenizer, documents="paragraph", out=folder / "c", **options)
    return folder / "c"


def original_ids(example):
    ids = example.input.copy()
    targets = example.head_targets["masked_lm"]
    ids[targets.positions] = targets.labels
    return ids


@pytest.fixture(scope="module")
def articles(tmp_path_factory, tiny_bert):
    """A corpus whose documents have many sentences each."""
    texts = prose(1200)
    return build_corpus(
        [" ".join(texts[i : i + 6]) for i in range(0, 1200, 6)], tiny_bert, tmp_path_factory.mktemp("a")
    )


def test_masking_rates_match_those_of_bert(articles):
    data = masked_lm(articles, input_length=128)
    tokenizer = Corpus(articles).tokenizer
    examples = [data.example(row % len(data), row // len(data)) for row in range(4000)]
    inputs = np.concatenate([e.input[e.head_targets["masked_lm"].positions] for e in examples])
    labels = np.concatenate([e.head_targets["masked_lm"].labels for e in examples])
    assert len(labels) / sum(len(e.input) for e in examples) == pytest.approx(0.15, abs=0.005)
    assert (inputs == tokenizer.mask_id).mean() == pytest.approx(0.8, abs=0.01)
    assert (inputs == labels).mean() == pytest.approx(0.1, abs=0.01)
    assert not {*labels, *inputs[inputs != tokenizer.mask_id]} & {*tokenizer.special_ids}
    assert np.mean([e.head_targets["next_sentence"].labels[0] for e in examples]) == pytest.approx(0.5, abs=0.03)
    assert max(len(e.input) for e in examples) == data.longest[0] == 128
    assert max(e.output_length for e in examples) == data.longest[1] == 19


@pytest.mark.parametrize("share", [0, 0.1, 0.5])
def test_the_share_of_short_sequences(articles, share):
    data = masked_lm(articles, input_length=128, short_seq_prob=share)
    full = masked_lm(articles, input_length=128, short_seq_prob=0)
    rows = np.arange(3000)
    lengths = data.input_lengths(rows % len(data), rows // len(data))
    full_lengths = full.input_lengths(rows % len(data), rows // len(data))
    assert 0.6 * share <= (lengths < full_lengths).mean() <= share + 0.02
    assert lengths[:50].tolist() == [len(data.example(row, 0).input) for row in range(50)]


def test_a_true_pair_is_consecutive_and_a_random_one_is_from_another_document_of_its_split(bert_corpus):
    corpus = Corpus(bert_corpus)
    tokenizer = corpus.tokenizer
    document_ends = corpus.document_ends(0)
    sentences = {0, *corpus.sentence_ends(0).tolist()}
    for split in ("train", "validation"):
        data = masked_lm(bert_corpus, split, input_length=500)
        (stretch,) = corpus.ranges(split)
        for row in range(len(data)):
            (first, second), is_random = data.segments(row, example_seed(7, row))
            example = data.example(row, 7)
            document_end = document_ends[document_ends > first.start][0]
            is_one_sentence = not any(first.start < end < document_end for end in sentences)
            assert first.start in sentences and (is_one_sentence or {first.end, second.start, second.end} <= sentences)
            assert first.start in stretch.tokens and second.start in stretch.tokens
            edges = [first.start, first.end - 1, second.start, second.end - 1]
            documents = document_ends.searchsorted(edges, side="right")
            assert documents[0] == documents[1] and documents[2] == documents[3]
            assert (documents[0] != documents[2]) == is_random
            assert is_random or first.end == second.start
            a, b = (corpus.tokens(0)[segment.start : segment.end].tolist() for segment in (first, second))
            assert original_ids(example).tolist() == [tokenizer.start_id, *a, tokenizer.end_id, *b, tokenizer.end_id]
            assert example.second_length == len(b) + 1 and example.head_targets["next_sentence"].labels == [is_random]


@pytest.mark.parametrize("family", ["tiny_bert", "tiny_roberta"])
@pytest.mark.parametrize("whole_word", [True, False])
def test_the_pieces_of_a_word_are_chosen_together(family, whole_word, request, tmp_path):
    folder = build_corpus(prose(150), request.getfixturevalue(family), tmp_path)
    data = masked_lm(folder, whole_word=whole_word, next_sentence=False)
    tokenizer = Corpus(folder).tokenizer
    partly_masked = 0
    for row in range(len(data)):
        example = data.example(row, 0)
        ids = original_ids(example)
        chosen = {*example.head_targets["masked_lm"].positions}
        pieces = [tokenizer.pieces[id_] for id_ in ids]
        continuations = [
            i
            for i in range(2, len(ids) - 1)
            if (pieces[i].startswith("##") if family == "tiny_bert" else pieces[i].isalpha() and pieces[i][0] != "Ġ")
        ]
        partly_masked += len(ids) > 30 and any((i in chosen) != (i - 1 in chosen) for i in continuations)
    assert (partly_masked == 0) if whole_word else partly_masked > 20


def test_a_single_word_always_has_a_target_and_the_cap_holds(tiny_bert, articles, tmp_path):
    data = masked_lm(build_corpus(["elelele"], tiny_bert, tmp_path, held_out=0), next_sentence=False, input_length=16)
    for seed in range(1000):
        example = data.example(0, seed)
        positions = example.head_targets["masked_lm"].positions
        assert len(positions) and positions.min() > 0 and positions.max() < len(example.input) - 1
    capped = masked_lm(articles, input_length=128, max_predictions=5)
    assert max(capped.example(row, 0).output_length for row in range(100)) == capped.longest[1] == 5


@pytest.mark.parametrize("overrides", [{}, {"next_sentence": False}, {"next_sentence": False, "documents": "joined"}])
def test_text_without_punctuation_is_covered_and_noise_changes_with_the_epoch(tiny_bert, tmp_path, overrides):
    folder = build_corpus(
        [text.replace(".", "").replace("\n", " ") * 9 for text in prose(12)], tiny_bert, tmp_path, held_out=0
    )
    data = masked_lm(folder, **overrides)
    seen = np.zeros(data.num_tokens, bool)
    for row, noise in np.ndindex(len(data), 12):
        for segment in data.segments(row, example_seed(noise, row))[0]:
            seen[segment.start : segment.end] = True
    assert seen.mean() > 0.97
    if not overrides:  # Sentences longer than a window also get balanced next-sentence labels.
        assert np.mean([data.segments(i % len(data), i)[1] for i in range(3000)]) == pytest.approx(0.5, abs=0.03)
    assert data.example(3, 0).input.tolist() == data.example(3, 0).input.tolist() != data.example(3, 1).input.tolist()


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_fractions_nest_and_share_their_held_out_part(tiny_bert, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(building, "MIN_SHARD_BYTES", 20_000)
    folder = build_corpus(prose(800), tiny_bert, tmp_path, workers=1)

    def documents(fraction, split="train", seed=seed):
        stretches = Corpus(folder, fraction, seed).ranges(split)
        return {(stretch.shard, document) for stretch in stretches for document in stretch.documents}

    everything = larger = documents(Fraction(1))
    assert len({shard for shard, _ in everything}) > 2
    for fraction in (Fraction(1, 2**power) for power in range(1, 5)):
        part = documents(fraction)
        assert part < larger and len(part) == pytest.approx(fraction * len(everything), abs=4)
        assert part != documents(fraction, seed=seed + 1)
        assert documents(fraction, "validation") == documents(Fraction(1), "validation")
        larger = part
    data = masked_lm(folder, fraction="1/16", split_seed=seed)
    ends = Corpus(folder).document_ends
    used = (segment for row in range(len(data)) for segment in data.segments(row, row)[0])
    assert {(shard, int(ends(shard).searchsorted(start, side="right"))) for shard, start, _ in used} == larger


@pytest.mark.parametrize("text", ["1/8", "0.125", "12.5%", "2 / 16", 0.125])
def test_every_spelling_of_a_fraction_is_normalized(text):
    assert MaskedLmSettings(corpus="", fraction=text).fraction == "1/8"


@pytest.mark.parametrize("text", ["0", "9/8", "1/0", "half", "nan", "1e999", "-1/2"])
def test_invalid_fractions_are_rejected(text):
    with pytest.raises(ValueError, match="write a share"):
        MaskedLmSettings(corpus="", fraction=text)
