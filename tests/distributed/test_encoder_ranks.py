"""Encoders whose layers share something: ALBERT's weights, MPNet's bias and DeBERTa's table of distances."""

import pytest

import spanloom
from spanloom.models.tensor_files import open_weights
from spanloom.recipe.loading import to_yaml
from tests.distributed.test_ranks import start_ranks
from tests.helpers import assert_near, json_lines, sentences, write_csv, write_tiny_bert

FAMILIES = ("albert", "mpnet", "deberta-v2")


def trained_weights(run):
    """The gradient of a key's bias is mostly rounding error, which Adam turns into a full-size step."""
    tensors = open_weights(run / "checkpoints/2").items()
    return {name: read() for name, read in tensors if not name.endswith(("key.bias", "k.bias", "key_proj.bias"))}


@pytest.mark.slow
def test_two_ranks_that_shard_and_recompute_train_and_score_as_one_does(tmp_path):
    rows = write_csv(tmp_path / "rows.csv", ["text", "kind"], sentences(30))
    recipe = {
        "model": {"dropout_rate": 0},
        "tasks": {"kinds": {"train": str(rows), "validation": 0.3, "input": "{text}", "target": "{kind}"}},
        "train": {"steps": 2, "batch_size": 7, "learning_rate": 1e-4},
        "checkpoints": {"every": 2},
        "hardware": {"device": "cpu", "precision": "fp32", "micro_batch_tokens": 30},
        "sweep": {"variants": {name: {"model.from": str(write_tiny_bert(tmp_path / name, name))} for name in FAMILIES}},
    }
    (tmp_path / "recipe.yaml").write_text(to_yaml(recipe))
    overrides = "hardware.shard=true", "hardware.activation_checkpointing=true"
    with start_ranks(2, tmp_path / "recipe.yaml", *overrides, "--out", tmp_path / "two") as ranks:
        spanloom.run(tmp_path / "recipe.yaml", out=tmp_path / "one")
        stderr = ranks[0].communicate(timeout=300)[1]
        assert [rank.wait(20) for rank in ranks] == [0, 0], stderr

    for family in FAMILIES:
        runs = tmp_path / "two" / family, tmp_path / "one" / family
        assert len(list(runs[0].glob("checkpoints/2/weights/*"))) == 2
        assert_near(*map(trained_weights, runs), 1e-3)
        for actual, expected in zip(*(json_lines(run / "train.jsonl") for run in runs), strict=True):
            assert actual["gradient_norm"] == pytest.approx(expected["gradient_norm"], rel=1e-4)
        predictions = [json_lines(next(run.glob("eval/validation/kinds-0*.jsonl"))) for run in runs]
        for actual, expected in zip(*predictions, strict=True):
            assert actual["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-4)
