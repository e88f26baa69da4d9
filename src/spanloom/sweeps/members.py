"""Finds a sweep's members (its individual runs) in a recipe or a sweep folder, and the model each starts from."""

import copy
import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

from spanloom.errors import InputError, suggest
from spanloom.models.released import RELEASE_BUCKET
from spanloom.recipe.document import Document
from spanloom.recipe.loading import RecipeSource, parse_recipe, read_recipe, resolve_values
from spanloom.recipe.overrides import Change, Overrides, apply, changes_in
from spanloom.recipe.schema import Recipe
from spanloom.recipe.sweeps import Member, members_of
from spanloom.runs.sweeps import VARIANT, MemberEntry, SweepFolder
from spanloom.storage.files import expand_user
from spanloom.storage.stores import is_url
from spanloom.tasks.corpus_settings import CorpusSettings


def find_members(recipe: RecipeSource, overrides: Overrides, only: Collection[str] = ()) -> list[Member] | None:
    """Return the members whose names match the `only` patterns, all validated, or None if this is not a sweep."""
    changes = changes_in(overrides)
    patterns = [only] if isinstance(only, str) else only
    is_remote_folder = is_url(recipe) and not str(recipe).endswith((".yaml", ".yml"))
    is_folder = is_remote_folder or (isinstance(recipe, str | os.PathLike) and expand_user(recipe).is_dir())
    members: list[Member] | None = None
    if is_folder and (entries := SweepFolder(recipe).members()):
        members = _load_members(entries, changes)
    elif not is_remote_folder:
        members = members_of(read_recipe(recipe), changes)
    if members is None:
        if patterns:
            raise InputError("--only selects members of a sweep, but this recipe has no `sweep` section.")
        return None
    names = [member.name for member in members]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise InputError(f"--only {pattern} matches no member. {suggest(pattern, names)}")
    members = [member for member in members if any(fnmatchcase(member.name, glob) for glob in patterns or ["*"])]
    for member in members:  # A mistake in the last member must show before the first one starts.
        try:
            _resolve_sweep_model(member)
            parse_recipe(member.document)
        except InputError as error:
            raise InputError(f"{member.name}: {error}") from None
    return members


def resolve_after(member: Member, folder: SweepFolder) -> Member:
    """Return the member with its `model` set to the run that its `after` names, if it has one."""
    if member.after is None:
        return member
    document = copy.deepcopy(member.document)
    apply(document, ("model",), folder.address_of(member.after), f"`after` of {member.name}")
    return replace(member, document=document)


def sweep_entry(member: Member) -> MemberEntry:
    """Return the member's entry for sweep.json."""
    recipe = resolve_values(member.document)
    return MemberEntry(name=member.name, values=member.values, recipe=recipe, after=member.after)


def _load_members(entries: list[MemberEntry], changes: list[Change]) -> list[Member]:
    members = [Member(row["name"], row["values"], read_recipe(row["recipe"]), row["after"]) for row in entries]
    for change in changes:
        if change.keys[0] in ("sweep", "vars") or any(".".join(change.keys) in member.values for member in members):
            raise InputError(f"{change.origin}: to change what is swept, name the recipe, with this folder as --out.")
        for member in members:
            apply(member.document, change.keys, copy.deepcopy(change.value), change.origin)
    return members


def _resolve_sweep_model(member: Member) -> None:
    """If `model` names another sweep, replace it with the one run there that has the same swept values."""
    document = member.document
    model = resolve_values(document).get("model")
    source = model.get("from") if isinstance(model, dict) else model
    if member.after or not isinstance(source, str) or source.startswith(RELEASE_BUCKET):
        return
    folder = SweepFolder(source)
    runs = {entry["name"]: entry["values"] for entry in folder.members()}
    if not runs:
        return
    shared = {key: value for key, value in member.values.items() if any(key in values for values in runs.values())}
    if not any(values.get(VARIANT) == member.values.get(VARIANT) for values in runs.values()):
        shared.pop(VARIANT, None)
    matches = [name for name, values in runs.items() if shared.items() <= values.items()]
    if len(matches) != 1:
        problem = f"{len(matches)} of its members agree ({', '.join(matches[:4])})" if matches else "no member agrees"
        raise document.error(("model",), f"{source} is a sweep, and {problem} with this one. Name a member's folder.")
    run_folder = folder.address_of(matches[0])
    if not folder.results_of(matches[0]):  # An unfinished run's best checkpoint would be mistaken for its final model.
        raise document.error(("model",), f"it starts from {run_folder}, which has not finished.")
    apply(document, ("model", "from"), run_folder, document.origin(("model",)) or "model")


def planning_document(member: Member, recipes: Mapping[str, Recipe]) -> Document:
    """Return the recipe to plan with. Its `after` run does not exist yet, so that run's initial model substitutes."""
    if member.after is None:
        return member.document
    if member.after not in recipes:
        raise InputError(f"it starts from {member.after}, so include that member in the plan.")
    predecessor = recipes[member.after]
    model = {key: value for key, value in predecessor.as_written()["model"].items() if key != "dropout_rate"}
    corpora = [task.corpus for task in predecessor.tasks.values() if isinstance(task, CorpusSettings)]
    document = copy.deepcopy(member.document)
    document.values["model"] = ({"tokenizer": corpora[0]} if corpora and "preset" in model else {}) | model
    return document
