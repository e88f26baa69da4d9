"""Tests of the recipes that ship with the package."""

import pytest

from spanloom.recipe.loading import load_recipe, shipped_recipes


@pytest.mark.parametrize(
    "name",
    [name for name in shipped_recipes() if name.startswith("circa-") and name not in ("circa-small", "circa-grid")],
)
def test_the_circa_recipes_have_the_published_settings(name):
    recipe = load_recipe(name, ["vars.kind=unmatched", "seed=948"])[0]
    (train,) = recipe.train
    assert (recipe.model.source, train.steps, train.batch_tokens) == ("google-t5/t5-large", 20_000, 65_536)
    assert (train.optimizer.name, train.optimizer.scale_parameter, train.learning_rate[0].peak) == (
        "adafactor",
        True,
        1e-3,
    )
    scored = recipe.tasks[(recipe.evaluate.task or [train.task])[0]]
    assert (scored.dataset, scored.split_seed) == ("circa/unmatched", 948)
