"""Makes the checks of `run` without starting a run, for `plan` and `submit`."""

from spanloom.api.evaluation_recipe import evaluation_plan
from spanloom.planning.plan import Plan, make_plan
from spanloom.progress import Progress
from spanloom.recipe.document import Document
from spanloom.recipe.loading import errors_located_in, load_recipe
from spanloom.runs.tracker import require_wandb


def checked_plan(document: Document, progress: Progress) -> Plan:
    """Fetch the recipe's model and data, check them, and return the plan of a new run."""
    recipe, _ = load_recipe(document)
    with errors_located_in(document):
        plan = make_plan(recipe, None, {}, None, progress) if recipe.trains else evaluation_plan(recipe, progress)
        plan.check()
        require_wandb(recipe.log.wandb)
    return plan
