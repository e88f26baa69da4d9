"""Tests of the options of generation, against `transformers`."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
import scipy.stats
import torch
import transformers

import spanloom
from spanloom.errors import InputError
from spanloom.evaluation.generation import Seq2SeqRunner, banned_ids
from spanloom.evaluation.generation_options import GenerationOptions
from spanloom.models.t5.decoder import TorchDecoder
from spanloom.models.t5.native_decoder import NativeDecoder
from spanloom.models.weights import fresh_model
from spanloom.tasks.examples import Example
from spanloom.tokenization.tokenizer import Tokenizer
from tests.helpers import (
    CPU,
    PLAIN,
    TINY_1_1,
    json_lines,
    load_spanloom,
    load_transformers,
    mixed_examples,
    padded,
    save_model,
    sentences,
    write_csv,
)

INPUTS = [np.minimum(example.input, 60) for example in mixed_examples(10)]
TEXTS = [text for text, _ in sentences(6)]
SUPPRESSED = tuple(range(9, 128))  # With so few tokens left, outputs repeat themselves, and end at many lengths.
NAMES = {
    "beams": "num_beams",
    "min_tokens": "min_new_tokens",
    "no_repeat_ngram": "no_repeat_ngram_size",
    "n_best": "num_return_sequences",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("model")
    tokenizer.save(folder)
    model = fresh_model(TINY_1_1.changed(d_kv=16), 1, CPU)
    rows = model.head("text").output_layer()[0].detach()
    rows[1] = 0.6 * (rows[4] + rows[6])  # The end token now competes with the two that this model prefers.
    save_model(model, folder)
    return folder


@pytest.fixture(scope="module")
def reference(folder):
    return load_transformers(folder)


@pytest.fixture(scope="module")
def runners(folder, tokenizer):
    """A runner for each decoder that this machine has."""
    model = load_spanloom(folder)
    decoders = [TorchDecoder(model), TorchDecoder(model, static_shapes=True)]
    with torch.no_grad():
        decoders += [NativeDecoder(model)] if NativeDecoder.supports(model) else []
    runners = [Seq2SeqRunner(model, tokenizer, PLAIN) for _ in decoders]
    for runner, decoder in zip(runners, decoders, strict=True):
        vars(runner)["decoder"] = decoder
    return runners


def generate(model, inputs, **keys):
    batch = padded([Example(ids, ids) for ids in inputs])
    del batch["labels"]
    outputs = model.generate(**batch, **{NAMES.get(name, name): value for name, value in keys.items()})
    return [ids[: ids.index(1) + 1] if 1 in ids else ids for ids in outputs[:, 1:].tolist()]


CONSTRAINTS = [
    {"min_tokens": 5},
    {"no_repeat_ngram": 1},
    {"no_repeat_ngram": 2},
    {"no_repeat_ngram": 3},
    {"repetition_penalty": 1.8},
    {"repetition_penalty": 0.6},
    {"min_tokens": 4, "no_repeat_ngram": 2, "repetition_penalty": 1.3},
]
BEAM_OPTIONS = [
    *({"length_penalty": penalty} for penalty in (-1.0, 0.0, 1.0, 2.0)),
    {"n_best": 3},
    {"n_best": 3, "early_stopping": True},
    {"n_best": 3, "early_stopping": "never", "length_penalty": 2.0},
    {"n_best": 2, "min_tokens": 3, "no_repeat_ngram": 2, "repetition_penalty": 1.2, "length_penalty": 0.6},
]


@pytest.mark.parametrize(
    "keys", [*CONSTRAINTS, *({"beams": 3} | keys for keys in CONSTRAINTS + BEAM_OPTIONS)], ids=json.dumps
)
def test_deterministic_options_give_the_outputs_of_transformers(runners, reference, keys):
    expected = generate(reference, INPUTS, max_new_tokens=10, suppress_tokens=list(SUPPRESSED), **keys)
    for runner in runners:
        outputs = runner.search(INPUTS, 10, GenerationOptions(**keys, suppress_tokens=SUPPRESSED))
        assert [ids for n_best in outputs for ids in n_best] == expected
    assert expected != generate(reference, INPUTS, max_new_tokens=10, suppress_tokens=list(SUPPRESSED))


@pytest.mark.parametrize(
    "keys",
    [
        {"temperature": 1.0},
        {"temperature": 0.5, "top_k": 0},
        {"top_k": 4},
        {"top_p": 0.6, "top_k": 0},
        {"temperature": 1.7, "top_k": 12, "top_p": 0.8, "repetition_penalty": 2.0, "min_tokens": 1},
    ],
    ids=json.dumps,
)
def test_samples_have_the_distribution_of_transformers(runners, reference, tokenizer, keys):
    ids = INPUTS[0][-4:]
    result = reference.generate(
        torch.tensor(ids)[None],
        max_new_tokens=1,
        do_sample=True,
        suppress_tokens=banned_ids(tokenizer, 128, allow_sentinels=False),
        output_scores=True,
        return_dict_in_generate=True,
        **{NAMES.get(name, name): value for name, value in keys.items()},
    )
    expected = result.scores[0][0].double().softmax(0).numpy()
    draws = [runners[-1].search([ids], 1, GenerationOptions(**keys, seed=seed, n_best=64))[0] for seed in range(40)]
    counts = np.bincount(np.ravel(draws), minlength=128)
    assert not counts[expected == 0].any()
    is_common = expected * counts.sum() >= 5
    observed = [*counts[is_common], counts[~is_common].sum()]
    shares = np.array([*expected[is_common], expected[~is_common].sum() + 1e-12])
    assert scipy.stats.chisquare(observed, shares * counts.sum()).pvalue > 0.001


def test_the_tokens_of_a_sample_are_drawn_independently(runners):
    keys = {"temperature": 1000.0, "n_best": 64, "min_tokens": 2, "suppress_tokens": tuple(range(4, 128))}
    draws = [runners[-1].search([INPUTS[0][-4:]], 2, GenerationOptions(**keys, seed=seed))[0] for seed in range(15)]
    pairs = Counter(tuple(ids) for samples in draws for ids in samples)
    assert len(pairs) == 9 and scipy.stats.chisquare(list(pairs.values())).pvalue > 0.001


def test_a_sample_depends_only_on_the_seed_and_the_row(runners):
    options = GenerationOptions(temperature=1.0, seed=7)
    together = runners[-1].search(INPUTS, 12, options)
    assert [runners[0].search([ids], 12, options)[0] for ids in INPUTS] == together
    assert runners[-1].search(INPUTS[::-1] * 2, 12, options) == together[::-1] * 2
    several = runners[-1].search(INPUTS, 12, GenerationOptions(temperature=1.0, seed=7, n_best=3))
    assert [samples[:1] for samples in several] == together and all(a != b != c for a, b, c in several)
    others = runners[-1].search(INPUTS, 12, GenerationOptions(temperature=1.0, seed=8))
    assert all(map(list.__ne__, together, others))


@pytest.mark.parametrize("keys", [{}, {"beams": 3, "n_best": 2}, {"top_p": 0.9}])
def test_an_output_ends_when_the_constraints_leave_no_token(runners, keys):
    options = GenerationOptions(**keys, no_repeat_ngram=1, min_tokens=20, suppress_tokens=SUPPRESSED)
    outputs = [ids for n_best in runners[-1].search(INPUTS, 20, options) for ids in n_best]
    assert all(ids[-1] == 1 and len(ids) == len(set(ids)) for ids in outputs)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"beams": 65}, "--beams must be between 1 and 64"),
        ({"top_p": 0}, "--top-p must be above 0"),
        ({"temperature": float("nan")}, "--temperature must be 0 or more"),
        ({"top_k": 2.5}, "--top-k must be a whole number"),
        ({"beams": 2, "top_k": 5}, "either --beams, or sampling"),
        ({"beams": 2, "n_best": 3}, "needs at least as many --beams"),
        ({"min_tokens": 9, "max_tokens": 8}, "above the limit of 8 tokens"),
    ],
)
def test_bad_options_are_refused(folder, keys, message):
    with pytest.raises(InputError, match=message):
        spanloom.load(folder).predict("fox", **keys)


def test_an_encoder_refuses_options_of_generation(tiny_bert):
    with pytest.raises(InputError, match="--top-k is for generating text, and this model is an encoder"):
        spanloom.load(tiny_bert).predict("a [MASK]", top_k=3)


def with_generation_config(folder, copy, **keys):
    shutil.copytree(folder, copy)
    ids = {"decoder_start_token_id": 0, "eos_token_id": 1, "pad_token_id": 0, "suppress_tokens": SUPPRESSED}
    (copy / "generation_config.json").write_text(json.dumps(ids | keys))
    return copy


@pytest.mark.parametrize(
    "keys",
    [
        {"num_beams": 3, "max_length": 9, "min_length": 4, "no_repeat_ngram_size": 2, "early_stopping": True},
        {"max_new_tokens": 7, "min_new_tokens": 3, "repetition_penalty": 1.5, "temperature": 0.7},
    ],
)
def test_a_models_generation_config_is_honoured(folder, tmp_path, keys):
    model = with_generation_config(folder, tmp_path / "model", **keys)
    tokenizer = Tokenizer.load(model)
    inputs = [np.array([*ids, 1]) for ids in tokenizer.plain_ids(TEXTS)]
    reference = transformers.AutoModelForSeq2SeqLM.from_pretrained(model)
    predictor = spanloom.load(model)
    assert predictor.predict(TEXTS) == tokenizer.decode(generate(reference, inputs))
    changed = generate(reference, inputs, beams=2, no_repeat_ngram=1)
    assert predictor.predict(TEXTS, beams=2, no_repeat_ngram=1) == tokenizer.decode(changed)


def test_a_model_may_sample_by_default_and_is_told_of_unsupported_keys(folder, tmp_path, log_text):
    keys = {"temperature": 2.0, "top_k": 5, "max_new_tokens": 8}
    samples = spanloom.load(with_generation_config(folder, tmp_path / "a", do_sample=True, typical_p=0.5, **keys))
    greedy = spanloom.load(with_generation_config(folder, tmp_path / "b", **keys))
    assert samples.predict(TEXTS) == greedy.predict(TEXTS, top_p=1.0) != greedy.predict(TEXTS)
    assert samples.predict(TEXTS, temperature=0) == greedy.predict(TEXTS)
    assert samples.predict(TEXTS, beams=2) == greedy.predict(TEXTS, beams=2)
    assert log_text().count("sets typical_p, which Spanloom does not apply") == 1
    with pytest.raises(InputError, match=r"generation_config\.json has a setting that can't be used"):
        spanloom.load(with_generation_config(folder, tmp_path / "c", num_beams="four")).predict("fox")


def test_a_score_uses_and_names_its_options(folder, tmp_path):
    rows = write_csv(tmp_path / "rows.csv", ["text", "kind"], sentences(6))
    task = {"validation": str(rows), "input": "{text}", "target": "{kind}", "target_length": 8}
    recipe = {"tasks": {"t": task}, "evaluate": {"min_tokens": 3}}

    def evaluate(model, name, **keys):
        (score,) = spanloom.evaluate(model, recipe=recipe, out=tmp_path / name, **keys)["scores"][:1]
        return score["settings"], json_lines(next((tmp_path / name).glob("eval/validation/t--*.jsonl")))

    settings, lines = evaluate(folder, "sampled", top_k=5, seed=3, n_best=2)
    assert settings["generation"] == {"top_k": 5, "seed": 3, "min_tokens": 3, "n_best": 2}
    expected = spanloom.load(folder).predict(TEXTS, max_tokens=8, **settings["generation"])
    assert [line["n_best"] for line in lines] == expected and [line["output"] for line in lines] == [
        first for first, _ in expected
    ]
    repeated = spanloom.run(tmp_path / "sampled/recipe.yaml", out=tmp_path / "repeated")
    assert repeated["scores"][0]["settings"] == settings

    del recipe["evaluate"]
    assert "generation" not in evaluate(folder, "plain")[0]
    model = with_generation_config(folder, tmp_path / "model", num_beams=3)
    settings, lines = evaluate(model, "own")
    assert (settings["beams"], settings["generation"]["length_penalty"]) == (3, 1)
    assert [line["output"] for line in lines] == spanloom.load(model).predict(TEXTS, max_tokens=8)
    with pytest.raises(InputError, match=r"evaluate\.top_p: top_p must be above 0"):
        spanloom.evaluate(folder, recipe=recipe, overrides=["evaluate.top_p=2"])


def test_a_runs_scores_follow_its_recipe(recipe, tmp_path):
    results = spanloom.run(recipe, ["train.steps=2", "evaluate.no_repeat_ngram=1"], out=tmp_path / "run")
    assert all(score["settings"]["generation"] == {"no_repeat_ngram": 1} for score in results["scores"])
    assert spanloom.evaluate(tmp_path / "run", split="test")["scores"] == results["scores"][-1:]
