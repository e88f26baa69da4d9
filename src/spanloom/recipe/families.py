"""What a task's declaration means for each family of models."""

from collections.abc import Iterable

from pydantic import ValidationError

from spanloom.errors import SettingError
from spanloom.metrics.catalogue import LABEL_METRICS, METRICS
from spanloom.models.bert_config import BertConfig
from spanloom.models.configs import first_validation_error
from spanloom.recipe.schema import Recipe
from spanloom.tasks.corpus_settings import CorpusSettings, MaskedSettings, SpanSettings
from spanloom.tasks.settings import TaskSettings


def for_family(recipe: Recipe, names: Iterable[str], encoder: BertConfig | None) -> Recipe:
    """With the tasks `names` as they are for that `encoder`, or for a T5. Doing it again changes nothing."""
    tasks = dict(recipe.tasks)
    for name in names:
        key, task = f"tasks.{name}", tasks[name]
        if encoder is None:
            if isinstance(task, MaskedSettings):
                raise SettingError(f"{key}.objective", "masked_lm is for BERT. T5 is pre-trained by span_corruption.")
            tasks[name] = task.model_copy(update={"encoder_input": None}) if isinstance(task, TaskSettings) else task
            continue
        own = _classified(key, task) if isinstance(task, TaskSettings) else _masked(key, task, encoder)
        if own.input_length > encoder.longest_input and "input_length" in task.model_fields_set:
            raise SettingError(f"{key}.input_length", f"this model has positions for {encoder.longest_input} tokens.")
        tasks[name] = own.model_copy(update={"input_length": min(own.input_length, encoder.longest_input)})
    return recipe.model_copy(update={"tasks": tasks})


def _masked(key: str, task: CorpusSettings, encoder: BertConfig) -> MaskedSettings:
    if isinstance(task, SpanSettings):
        if "objective" in task.model_fields_set or task.model_fields_set - MaskedSettings.model_fields.keys():
            raise SettingError(f"{key}.objective", "span_corruption is for T5. BERT is pre-trained by masked_lm.")
        try:
            task = MaskedSettings(**task.model_dump(exclude_unset=True))
        except ValidationError as error:
            raise SettingError(key, first_validation_error(error)) from None
    if task.next_sentence and encoder.model_type != "bert":
        raise SettingError(f"{key}.next_sentence", "RoBERTa and XLM-R have no such head.")
    possible = encoder.model_type == "bert" and task.documents == "apart"
    return task.model_copy(update={"next_sentence": possible if task.next_sentence is None else task.next_sentence})


def _classified(key: str, task: TaskSettings) -> TaskSettings:
    """An encoder writes no text. It chooses among labels, or gives a number."""
    if task.explanation:
        raise SettingError(f"{key}.explanation", "BERT writes no text. Leave this out, or use a T5.")
    known = [metric for metric in task.named_metrics.values() if metric in METRICS]
    for metric in (metric for metric in known if metric not in LABEL_METRICS and METRICS[metric].needs != "numbers"):
        raise SettingError(f"{key}.metrics", f"{metric} scores text, and BERT writes none. Use a T5 for this task.")
    has_numbers = not task.labels and any(METRICS[metric].needs == "numbers" for metric in known[:1])
    template = task.encoder_input or task.input
    if task.candidate:
        template = [*([template] if isinstance(template, str) else template), task.candidate]
    changes = {"input": template, "predicts": task.predicts or ("number" if has_numbers else "label")}
    changes |= {"scoring": "generate"}
    unused = dict.fromkeys(("encoder_input", "candidate", "target_length"))
    return task.model_copy(update=changes | unused | {"explains": False, "train_on_references": False})
