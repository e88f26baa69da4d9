import json

import jsonschema
import pytest
from ruamel.yaml import YAML

from spanloom.models.architectures import CONFIG_KEYS
from spanloom.recipe.json_schema import json_schema
from spanloom.recipe.loading import shipped_recipes
from tests.reference import generated_pages
from tests.surface import SURFACE_FILE, described_keys, recipe_keys, surface


def still_holds(line, current):
    """A command or function may come to need fewer arguments than it did, but never another one."""
    name, separator, needed = line.partition(" needs only:")
    if not separator:
        return line in current
    needs_now = [other.partition(separator)[2] for other in current if other.startswith(name + separator)]
    return any({*arguments.split()} <= {*needed.split()} for arguments in needs_now)


def test_the_public_surface_matches_its_record():
    recorded = set(SURFACE_FILE.read_text().splitlines())
    current = set(surface())
    assert not [line for line in recorded if not still_holds(line, current)], "Users' scripts rely on these."
    assert not current - recorded, "Run `make docs`, which records these as public from now on."


def test_every_key_is_described_and_the_generated_pages_are_current():
    config_keys = {f"model.{key}" for key in CONFIG_KEYS}
    assert set(described_keys()) | config_keys == set(dict(recipe_keys()))
    assert not [path for path, text in generated_pages().items() if path.read_text() != text], "Run `make docs`."


def test_the_schema_accepts_the_shipped_recipes_and_rejects_mistakes():
    schema = json.loads(json.dumps(json_schema()))
    jsonschema.Draft7Validator.check_schema(schema)
    validator = jsonschema.Draft7Validator(schema)
    for file in shipped_recipes().values():
        validator.validate(YAML(typ="safe").load(file))
    for text in ("train: {stepz: 1}", "train: [{steps: many}]", "train: {optimizer: sgd}", "tasks: {a: {lables: [x]}}"):
        with pytest.raises(jsonschema.ValidationError):
            validator.validate(YAML(typ="safe").load(text))
