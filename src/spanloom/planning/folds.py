"""Plans the runs of a cross-validation, so that a fold that can't train is found before the first one starts."""

from collections.abc import Iterator
from contextlib import contextmanager

from spanloom.errors import SettingError
from spanloom.planning.log_capture import quiet_logs
from spanloom.planning.plan import Plan, make_plan
from spanloom.progress import Progress
from spanloom.recipe.folds import fold_recipe
from spanloom.tasks.fold_settings import FOLDS, Fold


def plan_fold(plan: Plan, fold: Fold, progress: Progress) -> Plan:
    """Return the checked plan of one fold. Its notes and warnings would repeat those of `plan`, and are not shown."""
    with quiet_logs(), errors_in_fold(fold):
        fold_plan = make_plan(fold_recipe(plan.recipe, fold), None, {}, None, progress)
        fold_plan.check()
    return fold_plan


@contextmanager
def errors_in_fold(fold: Fold) -> Iterator[None]:
    """Name the fold in an error about another key, since that key may be right for the final model."""
    try:
        yield
    except SettingError as error:
        if error.key == FOLDS:
            raise
        raise SettingError(error.key, f"in {fold}: {error.problem}") from None
