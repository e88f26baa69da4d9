import json

import jsonschema
import pytest
from ruamel.yaml import YAML

from spanloom.models.architectures import CONFIG_KEYS
from spanloom.recipe.json_schema import json_schema
from spanloom.recipe.loading import shipped_recipes
from tests.surface import KEYS, PROMISED, described, keys_page, recipe_keys, surface


def test_nothing_that_was_offered_is_lost():
    promised, offered = set(PROMISED.read_text().splitlines()), set(surface())
    assert not promised - offered, "Users' scripts rely on these."
    assert not offered - promised, "Run `make docs`, which promises these from now on."


def test_every_key_is_described_and_the_page_is_current():
    of_configs = {f"model.{key}" for key in CONFIG_KEYS}
    assert set(described()) | of_configs == set(dict(recipe_keys()))
    assert KEYS.read_text() == keys_page(), "Run `make docs`."


def test_the_schema_takes_the_shipped_recipes_and_refuses_mistakes():
    jsonschema.Draft7Validator.check_schema(schema := json.loads(json.dumps(json_schema())))
    validator = jsonschema.Draft7Validator(schema)
    for file in shipped_recipes().values():
        validator.validate(YAML(typ="safe").load(file))
    for text in ("train: {stepz: 1}", "train: [{steps: many}]", "train: {optimizer: sgd}", "tasks: {a: {lables: [x]}}"):
        with pytest.raises(jsonschema.ValidationError):
            validator.validate(YAML(typ="safe").load(text))
