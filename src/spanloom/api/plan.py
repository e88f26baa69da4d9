"""`spanloom.plan`, which checks a recipe and estimates what its run would take."""

import logging
import os
from collections.abc import Collection
from dataclasses import dataclass

from spanloom.api.checked_plan import checked_plan
from spanloom.errors import InputError
from spanloom.estimates.accelerators import chips, find_machine
from spanloom.estimates.estimator import Estimate as Estimate
from spanloom.estimates.estimator import Estimator
from spanloom.estimates.speeds import parse_utilization
from spanloom.planning.plan import Plan
from spanloom.progress import SILENT, Progress
from spanloom.recipe.document import Document
from spanloom.recipe.loading import RecipeSource, load_recipe
from spanloom.recipe.overrides import Overrides
from spanloom.recipe.schema import Recipe
from spanloom.sweeps.members import find_members, planning_document
from spanloom.sweeps.notices import vocabulary_notices_once

log = logging.getLogger(__name__)


def plan(
    recipe: RecipeSource,
    overrides: Overrides = (),
    *,
    on: str | None = None,
    measure: bool = True,
    utilization: float | str | os.PathLike[str] | None = None,
    accelerators: str | os.PathLike[str] | None = None,
    only: Collection[str] = (),
    progress: Progress = SILENT,
) -> Estimate:
    """Check a recipe, fetch its model and data, and return estimates of its run's memory, disk, time and cost.

    Args:
        recipe: A YAML file, a shipped recipe's name, or a dictionary. A sweep's estimates are under "members".
        overrides: Changes to the recipe, as `KEY=VALUE` strings or as a dictionary by dotted key.
        on: The hardware to estimate for, such as "8xH100" or "v3-8". Default: this machine.
        measure: Whether to time a few steps. Nothing is timed if `on` or `utilization` is given.
        utilization: The fraction of the peak FLOP/s to assume, such as 0.3 or "30%", or a finished run to take it from.
        accelerators: A YAML file that adds chips to the table, or changes their peak FLOP/s, memory or price.
        only: Patterns. Only the members of a sweep whose names match one of them are estimated.
        progress: Draws progress bars. By default there are none.
    """
    overrides = overrides if isinstance(overrides, str | dict) else list(overrides)
    table = chips(accelerators)
    estimator = Estimator(table, find_machine(on, table) if on else None, measure, parse_utilization(utilization))
    members = find_members(recipe, overrides, only)
    if members is None:
        _, document = load_recipe(recipe, overrides)
        return estimator.estimate(checked_plan(document, progress))
    estimates: list[Estimate] = []
    checked_recipes: dict[str, Recipe] = {}
    with vocabulary_notices_once():
        for member in members:
            log.info("== %s", member.name)
            try:
                member_plan = checked_plan(planning_document(member, checked_recipes), progress)
                checked_recipes[member.name] = member_plan.recipe
                estimates.append({"name": member.name, "values": member.values} | estimator.estimate(member_plan))
            except InputError as error:
                raise InputError(f"{member.name}: {error}") from None
    costs = [estimate["cost"] for estimate in estimates]
    seconds = sum(estimate["seconds"] for estimate in estimates)
    return {"members": estimates, "seconds": seconds, "cost": None if None in costs else sum(costs)}


@dataclass
class Planner(Estimator):
    """An estimator that also checks recipes, for `submit`."""

    progress: Progress = SILENT

    def checked(self, document: Document) -> Plan:
        return checked_plan(document, self.progress)
