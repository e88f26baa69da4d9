"""All the built-in data sets, by the name that a task's `dataset` key uses."""

from spanloom.tasks.benchmarks import circa, cnn_dailymail, explained, glue, pronouns, squad, superglue, wmt
from spanloom.tasks.benchmarks.dataset import Dataset

DATASETS: dict[str, Dataset] = {
    name: dataset
    for module in (circa, explained, superglue, pronouns, glue, squad, cnn_dailymail, wmt)
    for name, dataset in module.DATASETS.items()
}
