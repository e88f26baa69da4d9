"""`--precision int8` for every family, with and without the C kernels."""

import pytest
import torch

import spanloom
from spanloom.batching.ragged import ragged_batch
from spanloom.errors import InputError
from spanloom.evaluation.search import log_likelihoods
from spanloom.kernels.library import kernels_available
from spanloom.models.packing import pack_in_int8
from spanloom.models.weights import fresh_model
from spanloom.reports.tables import score_notes
from spanloom.tasks.examples import MASKED_LM, Example, HeadTargets
from tests.helpers import CPU, TINY, TINY_1_1, TINY_ENCODERS, mixed_examples, sentences
from tests.sample_runs import train_kinds


@pytest.fixture(params=["1", "0"], ids=["kernels", "torch"])
def _with_and_without_kernels(request, monkeypatch):
    monkeypatch.setenv("SPANLOOM_KERNELS", request.param)


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.usefixtures("_with_and_without_kernels")
@pytest.mark.parametrize("family", TINY_ENCODERS)
@torch.no_grad()
def test_an_encoders_states_are_near_fp32s_and_do_not_depend_on_the_batch(family):
    model = fresh_model(TINY_ENCODERS[family].changed(vocab_size=100, heads={"masked_lm": True}), 0, CPU)
    examples = [
        Example(ids, head_targets={MASKED_LM: HeadTargets(ids[:1] * 0, ids[:1])}) for ids, *_ in mixed_examples(6)
    ]

    def states(examples):
        return model.states(ragged_batch(examples))[0]

    exact = states(examples)
    pack_in_int8(model)
    rounded = states(examples)
    assert 1e-4 < relative_error(rounded, exact) < 0.02
    alone = torch.cat([states([example]) for example in examples])
    if model.needs_single_rows:
        assert "deberta" in family
    else:
        assert torch.equal(alone, rounded) if kernels_available() else relative_error(alone, rounded) < 1e-4


@pytest.mark.skipif(not kernels_available(), reason="needs the C kernels")
@torch.no_grad()
def test_the_projection_of_narrow_embeddings_does_not_depend_on_the_batch():
    model = fresh_model(TINY_ENCODERS["electra"].changed(embedding_size=128, hidden_size=256), 0, CPU)
    pack_in_int8(model)
    x = torch.randn(300, 128, generator=torch.Generator().manual_seed(0))
    for rows in (1, 2, 3, 5):
        assert torch.equal(model.encoder.projection(x[:rows]), model.encoder.projection(x)[:rows])


@pytest.mark.usefixtures("_with_and_without_kernels")
@pytest.mark.parametrize("config", [TINY, TINY.changed(d_kv=16), TINY_1_1.changed(d_kv=16)])
@pytest.mark.parametrize("continuations", [[[5, 6, 1]], [[id_] * 12 for id_ in range(40)]], ids=["one", "many"])
@torch.no_grad()
def test_a_decoders_likelihoods_are_near_fp32s(config, continuations):
    model = fresh_model(config, 0, CPU)
    inputs = [example.input for example in mixed_examples(4)]
    exact = log_likelihoods(model.make_decoder(), inputs, continuations)
    pack_in_int8(model)
    rounded = log_likelihoods(model.make_decoder(), inputs, continuations)
    assert 1e-6 < relative_error(rounded, exact) < 0.01
    alone = torch.cat([log_likelihoods(model.make_decoder(), [ids], continuations) for ids in inputs])
    assert relative_error(alone, rounded) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("model", ["tiny_model", "tiny_bert"])
def test_a_score_names_its_precision_and_is_not_reused_for_another(model, request, tmp_path, log_text):
    run = train_kinds(tmp_path, request.getfixturevalue(model))
    (exact,) = spanloom.evaluate(run)["scores"]
    assert exact["settings"]["precision"] == "fp32" and log_text().count("scored already") == 1
    (rounded,) = spanloom.evaluate(run, precision="int8", out=tmp_path / "int8")["scores"]
    assert rounded["settings"]["precision"] == "int8" and log_text().count("scored already") == 1
    assert rounded["value"] == exact["value"] and score_notes([rounded]) == ["Computed in int8."]
    (repeated,) = spanloom.run(tmp_path / "int8/recipe.yaml", out=tmp_path / "again")["scores"]
    assert repeated["settings"] == rounded["settings"]
    assert ("no faster than fp32" in log_text()) != kernels_available()

    texts = [text for text, _ in sentences(20)]
    assert spanloom.load(run, precision="int8").predict(texts) == spanloom.load(run).predict(texts)
    with pytest.raises(InputError, match="--precision can be"):
        spanloom.evaluate(run, precision="int4")
    with pytest.raises(InputError, match="recipe with no `train`"):
        spanloom.run(run, ["evaluate.precision=int8"])
