"""The members that a command is about, from a sweep's recipe or from its folder."""

import copy
import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

from spanloom.errors import InputError, suggest
from spanloom.recipe.document import Document
from spanloom.recipe.loading import RecipeSource, parse_recipe, read_recipe, resolve_values
from spanloom.recipe.overrides import Change, Overrides, apply, changes_in
from spanloom.recipe.schema import Recipe
from spanloom.recipe.sweeps import Member, members_of
from spanloom.runs.sweeps import VARIANT, Listed, SweepFolder
from spanloom.storage.files import expand_user
from spanloom.storage.stores import is_url
from spanloom.tasks.corpus_settings import CorpusSettings


def find_members(recipe: RecipeSource, overrides: Overrides, only: Collection[str] = ()) -> list[Member] | None:
    """None if it is no sweep. Each recipe is checked, so that a mistake in the last shows before the first starts."""
    changes, only = changes_in(overrides), [only] if isinstance(only, str) else only
    is_folder = is_url(recipe) and not str(recipe).endswith((".yaml", ".yml"))
    may_be_stored = is_folder or (isinstance(recipe, str | os.PathLike) and expand_user(recipe).is_dir())
    members: list[Member] | None = None
    if may_be_stored and (listed := SweepFolder(recipe).members()):
        members = _stored(listed, changes)
    elif not is_folder:
        members = members_of(read_recipe(recipe), changes)
    if members is None:
        if only:
            raise InputError("--only chooses among the members of a sweep, and this recipe has no `sweep` section.")
        return None
    names = [member.name for member in members]
    for pattern in (pattern for pattern in only if not any(fnmatchcase(name, pattern) for name in names)):
        raise InputError(f"--only {pattern} matches no member. {suggest(pattern, names)}")
    members = [own for own in members if not only or any(fnmatchcase(own.name, pattern) for pattern in only)]
    for member in members:
        try:
            _start_from_another_sweep(member)
            parse_recipe(member.document)
        except InputError as error:
            raise InputError(f"{member.name}: {error}") from None
    return members


def placed(member: Member, folder: SweepFolder) -> Member:
    """With the run that it comes `after` as its model."""
    if member.after is None:
        return member
    document = copy.deepcopy(member.document)
    apply(document, ("model",), folder.place(member.after), f"`after` of {member.name}")
    return replace(member, document=document)


def listed(member: Member) -> Listed:
    return Listed(name=member.name, values=member.values, recipe=resolve_values(member.document), after=member.after)


def _stored(members: list[Listed], changes: list[Change]) -> list[Member]:
    result = [Member(own["name"], own["values"], read_recipe(own["recipe"]), own["after"]) for own in members]
    for change in changes:
        if change.keys[0] in ("sweep", "vars") or any(".".join(change.keys) in own.values for own in result):
            raise InputError(f"{change.origin}: to change what is swept, name the recipe, with this folder as --out.")
        for member in result:
            apply(member.document, change.keys, copy.deepcopy(change.value), change.origin)
    return result


def _start_from_another_sweep(member: Member) -> None:
    """A model that is a sweep stands for its one member that agrees with this one on the keys that both sweep."""
    model = resolve_values(member.document).get("model")
    name = model.get("from") if isinstance(model, dict) else model
    if member.after or not isinstance(name, str) or name.startswith("gs://t5-data/"):
        return
    if not (theirs := (folder := SweepFolder(name)).members()):
        return
    shared = [key for key in member.values if any(key in own["values"] for own in theirs)]
    if not any(own["values"].get(VARIANT) == member.values.get(VARIANT) for own in theirs):
        shared = [key for key in shared if key != VARIANT]
    found = [own["name"] for own in theirs if all(own["values"].get(key) == member.values[key] for key in shared)]
    if len(found) != 1:
        raise _no_single_start(member.document, name, found)
    if not folder.results_of(found[0]):  # It may have a best checkpoint so far, which would pass for its model.
        raise member.document.error(("model",), f"it starts from {folder.place(found[0])}, which has not finished.")
    apply(member.document, ("model", "from"), folder.place(found[0]), member.document.origin(("model",)) or "model")


def _no_single_start(document: Document, name: str, found: list[str]) -> InputError:
    which = f"{len(found)} of its members agree ({', '.join(found[:4])})" if found else "none of its members agrees"
    return document.error(("model",), f"{name} is a sweep, and {which} with this one. Name a member's folder.")


def standing_in(member: Member, recipes: Mapping[str, Recipe]) -> Document:
    """Its recipe for a plan. The run that it comes after is yet to be made, so a model of that shape stands in."""
    if member.after is None:
        return member.document
    if member.after not in recipes:
        raise InputError(f"it starts from {member.after}, so plan that with it.")
    earlier, document = recipes[member.after], copy.deepcopy(member.document)
    model = {key: own for key, own in earlier.as_written()["model"].items() if key != "dropout_rate"}
    corpora = [own.corpus for own in earlier.tasks.values() if isinstance(own, CorpusSettings)]
    document.values["model"] = ({"tokenizer": corpora[0]} if corpora and "preset" in model else {}) | model
    return document
