"""The recipe's JSON Schema, for editors. It covers keys, types and choices, and leaves the other checks to `plan`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spanloom.models.architectures import CONFIG_CLASSES, CONFIG_KEYS, PRESETS
from spanloom.recipe.document import read_document
from spanloom.recipe.keys import find_key
from spanloom.recipe.schema import Recipe

Schema = dict[str, Any]
# The keys, by section, that pydantic's schema lacks because they are consumed before validation, or describes loosely.
_EXTRA_PROPERTIES: dict[str, dict[str, Schema]] = {
    "": {"vars": {"type": "object"}, "sweep": {"type": "object"}},
    "model": {"preset": {"enum": list(PRESETS)}},
    "tasks.*": {"like": {"type": "string"}},
}
_VARIABLE = {"type": "string", "pattern": r"\$\{"}
_NUMBER_AS_TEXT = {"type": "string", "pattern": r"\$\{|^auto$|^[-+.\d]"}  # YAML reads some numbers as strings.


def json_schema() -> Schema:
    schema = Recipe.model_json_schema()
    configs = [config.model_json_schema()["properties"] for config in CONFIG_CLASSES]
    for key in CONFIG_KEYS:
        schema["$defs"]["ModelSettings"]["properties"][key] = _any_of(configs, key)
    descriptions = read_document(Path(__file__).with_name("keys.yaml")).values
    (section,) = _Converter(schema["$defs"], descriptions).accepted_forms(schema, "")
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "A Spanloom recipe"} | section


def _any_of(sections: list[Schema], name: str) -> Schema:
    return {"anyOf": [section[name] for section in sections if name in section]}


@dataclass
class _Converter:
    """Converts pydantic's schema of the validated values into a schema of what a user may write."""

    definitions: Schema
    descriptions: dict[str, list[str]]  # the default and the meaning of each dotted key

    def accepted_forms(self, schema: Schema, key: str) -> list[Schema]:
        """Return a schema for each form in which the value of `key` can be written."""
        options = self._options(schema)
        if sections := [option["properties"] for option in options if "properties" in option]:
            fields = {name: _any_of(sections, name) for section in sections for name in section}
            fields |= _EXTRA_PROPERTIES.get(key, {})
            properties = {name: self._property(field, f"{key}.{name}".lstrip(".")) for name, field in fields.items()}
            short_for = find_key(key.split(".")).short_for
            short_forms = self.accepted_forms(fields[short_for], "") if short_for else []
            return [{"type": "object", "properties": properties, "additionalProperties": False}, *short_forms]
        forms: list[Schema] = []
        for option in options:
            kind = option.get("type")
            if "enum" in option or "const" in option:
                forms += [{"enum": option.get("enum") or [option["const"]]}, _VARIABLE]
            elif kind == "array":  # A single item needs no list around it.
                items = self.accepted_forms(option["items"], key)
                forms += [*items, {"type": "array", "items": {"anyOf": items}}]
            elif kind == "object":
                values = option.get("additionalProperties")
                values = self._nullable(values, f"{key}.*") if isinstance(values, dict) else True
                forms.append({"type": "object", "additionalProperties": values})
            elif kind == "string":
                forms.append({"type": ["string", "number", "boolean"]})
            elif kind != "null":
                forms += [{"type": kind}, _NUMBER_AS_TEXT]
        return [form for index, form in enumerate(forms) if form not in forms[:index]]

    def _nullable(self, schema: Schema, key: str) -> Schema:
        return {"anyOf": [*self.accepted_forms(schema, key), {"type": "null"}]}

    def _property(self, schema: Schema, key: str) -> Schema:
        default, meaning = self.descriptions.get(key, ("", "A key of config.json."))
        return {"description": f"{meaning}\n\nDefault: {default}" if default else meaning} | self._nullable(schema, key)

    def _options(self, schema: Schema) -> list[Schema]:
        """Return the members of a union, with nested unions flattened and references resolved."""
        if "$ref" in schema:
            return [self.definitions[schema["$ref"].rpartition("/")[2]]]
        members = schema.get("anyOf") or schema.get("oneOf")
        return [option for member in members for option in self._options(member)] if members else [schema]
