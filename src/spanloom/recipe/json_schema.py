"""The recipe's JSON Schema, for editors. It knows keys, types and choices, and leaves the other checks to `plan`."""

from pathlib import Path
from typing import Any

from spanloom.models.architectures import CONFIG_CLASSES, CONFIG_KEYS, PRESETS
from spanloom.recipe.document import read_document
from spanloom.recipe.schema import Recipe

Schema = dict[str, Any]
_TEXT: Schema = {"type": "string"}
# What is read before the typed settings are, and the short forms that these take.
_MORE_KEYS: dict[str, dict[str, Schema]] = {
    "": {"vars": {"type": "object"}, "sweep": {"type": "object"}},
    "model": {"config": _TEXT, "preset": {"enum": list(PRESETS)}},
    "tasks.*": {"like": _TEXT},
}
_SHORT_FOR = {"model": "from", "train.optimizer": "name", "train.learning_rate": "peak"}
_AS_TEXT = r"\$\{|^auto$|^[-+.\d]"  # a variable, or a number that YAML takes for text


def json_schema() -> Schema:
    whole = Recipe.model_json_schema()
    families = [config.model_json_schema()["properties"] for config in CONFIG_CLASSES]
    for key in CONFIG_KEYS:
        whole["$defs"]["ModelSettings"]["properties"][key] = {"anyOf": [keys[key] for keys in families if key in keys]}
    words = read_document(Path(__file__).with_name("keys.yaml")).values
    (section,) = _Writer(whole["$defs"], words).forms(whole, "")
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "A Spanloom recipe"} | section


class _Writer:
    def __init__(self, definitions: Schema, words: dict[str, list[str]]) -> None:
        self._definitions, self._words = definitions, words

    def forms(self, given: Schema, key: str) -> list[Schema]:
        """The ways to write a value, from pydantic's schema of what it becomes."""
        options = self._options(given)
        if sections := [own["properties"] for own in options if "properties" in own]:
            names = dict.fromkeys(name for own in sections for name in own)
            keys = {name: {"anyOf": [own[name] for own in sections if name in own]} for name in names}
            keys |= _MORE_KEYS.get(key, {})
            properties = {name: self._entry(own, f"{key}.{name}".lstrip(".")) for name, own in keys.items()}
            short = self.forms(keys[_SHORT_FOR[key]], "") if key in _SHORT_FOR else []
            return [{"type": "object", "properties": properties, "additionalProperties": False}, *short]
        forms: list[Schema] = []
        for own in options:
            kind, inner = own.get("type"), own.get("additionalProperties")
            if "enum" in own or "const" in own:
                forms += [{"enum": own.get("enum") or [own["const"]]}, _TEXT | {"pattern": r"\$\{"}]
            elif kind == "array":  # One item needs no list around it.
                forms += [*(items := self.forms(own["items"], key)), {"type": "array", "items": {"anyOf": items}}]
            elif kind == "object":
                values = (
                    {"anyOf": [*self.forms(inner, f"{key}.*"), {"type": "null"}]} if isinstance(inner, dict) else True
                )
                forms.append({"type": "object", "additionalProperties": values})
            elif kind == "string":
                forms.append({"type": ["string", "number", "boolean"]})
            elif kind != "null":
                forms += [{"type": kind}, _TEXT | {"pattern": _AS_TEXT}]
        return [own for at, own in enumerate(forms) if own not in forms[:at]]

    def _entry(self, given: Schema, key: str) -> Schema:
        default, meaning = self._words.get(key, ("", "A key of config.json."))
        description = f"{meaning}\n\nDefault: {default}" if default else meaning
        return {"description": description, "anyOf": [*self.forms(given, key), {"type": "null"}]}

    def _options(self, given: Schema) -> list[Schema]:
        if "$ref" in given:
            return [self._definitions[given["$ref"].rpartition("/")[2]]]
        inner = given.get("anyOf") or given.get("oneOf")
        return [option for own in inner for option in self._options(own)] if inner else [given]
