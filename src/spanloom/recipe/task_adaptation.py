"""Adapts a recipe's tasks to its model: an encoder and an encoder-decoder read the same task differently."""

from collections.abc import Iterable

from pydantic import ValidationError

from spanloom.errors import SettingError
from spanloom.metrics.catalogue import LABEL_METRICS, METRICS
from spanloom.models.architectures import architecture_of
from spanloom.models.config import Architecture, ModelConfig
from spanloom.recipe.schema import Recipe
from spanloom.settings import first_validation_error
from spanloom.tasks.corpus_settings import CorpusSettings, MaskedLmSettings, SpanCorruptionSettings
from spanloom.tasks.examples import NEXT_SENTENCE
from spanloom.tasks.instructions import has_instruction, with_instruction
from spanloom.tasks.settings import TaskSettings


def adapt_tasks(recipe: Recipe, names: Iterable[str], config: ModelConfig) -> Recipe:
    """Return the recipe with the tasks `names` adapted to this model. Doing it again changes nothing."""
    family = architecture_of(config)
    tasks = dict(recipe.tasks)
    for name in names:
        key = f"tasks.{name}"
        task = tasks[name]
        if isinstance(task, CorpusSettings):
            adapted: TaskSettings | CorpusSettings = _with_objective(key, task, family)
        elif family.generates:
            adapted = _with_template(key, task).model_copy(update={"encoder_input": None})
        else:
            adapted = _for_encoder(key, task, family)
        defaults = family.defaults.for_phase(isinstance(task, CorpusSettings)).task_keys
        unset = defaults.keys() - adapted.model_fields_set
        adapted = adapted.model_copy(update={field: defaults[field] for field in unset})
        longest = config.shape.longest_input or adapted.input_length
        if adapted.input_length > longest and "input_length" in task.model_fields_set:
            raise SettingError(f"{key}.input_length", f"this model has positions for {longest} tokens.")
        tasks[name] = adapted.model_copy(update={"input_length": longest} if adapted.input_length > longest else {})
    return recipe.model_copy(update={"tasks": tasks})


def with_instructions(recipe: Recipe, by_default: bool) -> Recipe:
    """Pose the tasks that ask for it as instructions, and `by_default` also the others that have one."""
    tasks = dict(recipe.tasks)
    for name, task in recipe.tasks.items():
        if isinstance(task, TaskSettings):
            default = with_instruction(task) if by_default and task.template is None else None
            tasks[name] = default or _with_template(f"tasks.{name}", task)
    return recipe.model_copy(update={"tasks": tasks})


def _with_template(key: str, task: TaskSettings) -> TaskSettings:
    if task.template == "prefix" and has_instruction(task):
        raise SettingError(f"{key}.template", "this recipe has the instruction as the task's `input`. Leave it out.")
    if task.template != "instruction" or has_instruction(task):
        return task
    if not (instructed := with_instruction(task)):
        problem = (
            "this task has no built-in instruction, or its `input` or `labels` were changed. Write one as `input`."
        )
        raise SettingError(f"{key}.template", problem)
    return instructed


def _with_objective(key: str, task: CorpusSettings, family: Architecture) -> CorpusSettings:
    """Give a corpus task the family's objective. A task that names none arrives here parsed as span corruption."""
    if family.generates:
        if isinstance(task, MaskedLmSettings):
            raise SettingError(f"{key}.objective", f"masked_lm is for encoders. {family.name} takes span_corruption.")
        return task
    if isinstance(task, SpanCorruptionSettings):
        if "objective" in task.model_fields_set or task.model_fields_set - MaskedLmSettings.model_fields.keys():
            raise SettingError(f"{key}.objective", f"span_corruption needs a decoder. {family.name} takes masked_lm.")
        try:
            task = MaskedLmSettings(**task.model_dump(exclude_unset=True))
        except ValidationError as error:
            raise SettingError(key, first_validation_error(error)) from None
    if task.next_sentence and NEXT_SENTENCE not in family.outputs:
        raise SettingError(f"{key}.next_sentence", f"{family.name} has no such head.")
    default = NEXT_SENTENCE in family.outputs and task.documents == "apart"
    return task.model_copy(update={"next_sentence": default if task.next_sentence is None else task.next_sentence})


def _for_encoder(key: str, task: TaskSettings, family: Architecture) -> TaskSettings:
    """Make the task predict labels or a number, since an encoder generates no text."""
    if task.explanation:
        problem = f"{family.name} writes no text. Remove this key, or use an encoder-decoder."
        raise SettingError(f"{key}.explanation", problem)
    if task.template == "instruction" or task.label_words:
        problem = f"this is for a model that writes text, and {family.name} writes none."
        raise SettingError(f"{key}.{'label_words' if task.label_words else 'template'}", problem)
    task = task.with_span_defaults()
    metrics = [metric for metric in task.named_metrics.values() if metric in METRICS and not task.has_spans]
    for metric in metrics:
        if metric not in LABEL_METRICS and METRICS[metric].needs != "numbers":
            problem = f"{metric} scores text, and {family.name} writes none. Use an encoder-decoder for this task."
            raise SettingError(f"{key}.metrics", problem)
    is_regression = not task.labels and any(METRICS[metric].needs == "numbers" for metric in metrics[:1])
    template = task.encoder_input or task.input
    if task.candidate:
        template = [*([template] if isinstance(template, str) else template), task.candidate]
    predicts = task.predicts or ("number" if is_regression else "label")
    if predicts not in family.outputs:
        raise SettingError(f"{key}.predicts", f"{family.name} has no head for {predicts}.")
    changes = {"input": template, "predicts": predicts, "encoder_input": None, "candidate": None}
    no_decoding = {"scoring": "generate", "target_length": None, "explains": False, "train_on_references": False}
    return task.model_copy(update={**changes, **no_decoding})
