"""Each task goes on in its own order of examples, whichever phase or mixture draws from it."""

import json
import shutil

import pytest

import spanloom
from spanloom.api.checkpoints import rewind
from spanloom.batching.order import DataOrder
from spanloom.errors import Stopped
from spanloom.storage.manifest import write_manifest
from spanloom.training.batches import Phase
from tests.helpers import as_examples, mixed_examples, stop_at, weights_bytes

MIXTURES = {"even": {"rates": {"kinds": 1, "echo": 1}}, "uneven": {"rates": {"kinds": 3, "echo": 1}}}
PHASES = {
    "tasks.echo": {"like": "kinds", "target": "{text}"},
    "mixtures": MIXTURES,
    "train": [{"task": "kinds", "steps": 2, "batch_size": 4}, {"task": "even"}, {"task": "uneven"}],
    "evaluate": {"task": "kinds", "limit": 2, "test_limit": 2},
    "checkpoints.every": 3,
}


@pytest.fixture
def trained(monkeypatch):
    """The examples of each batch that is trained on, as (input, target) ids."""
    batches = {}
    batch_after = Phase.batch_after

    def record_batch(self, drawn):
        examples, micro_batches = batch_after(self, drawn)
        batches[self.start_step, drawn] = [(tuple(e.input), tuple(e.target)) for e in examples]
        return examples, micro_batches

    def take_examples():
        """A phase also builds the batch after its last, which is left out."""
        last_batches = {start: (start, drawn) for start, drawn in sorted(batches)}
        examples = [example for key in sorted(batches) if key not in last_batches.values() for example in batches[key]]
        batches.clear()
        return examples

    monkeypatch.setattr(Phase, "batch_after", record_batch)
    return take_examples


def test_an_order_goes_on_from_any_counts_of_its_tasks():
    sources = {name: as_examples(mixed_examples(size)) for name, size in {"a": 7, "b": 50, "c": 13}.items()}
    order = DataOrder(sources, {"a": 0.2, "b": 0.5, "c": 0.3}, 0)
    before = {"a": 9, "c": 1, "unused": 5}
    continued = order.continuing(before, position=40)
    tasks, rows, epochs = continued.draws(40, 101)
    for index, name in enumerate("abc"):
        alone = DataOrder(sources, {name: 1}, 0).draws(before.get(name, 0), (tasks == index).sum())
        assert rows[tasks == index].tolist() == alone.rows.tolist()
        assert epochs[tasks == index].tolist() == alone.epochs.tolist()
        assert continued.task_draws(141)[name] == before.get(name, 0) + len(alone.rows)


@pytest.mark.slow
def test_no_row_repeats_within_an_epoch_across_phases_and_a_resume(recipe, tmp_path, trained):
    spanloom.run(recipe, PHASES, out=tmp_path / "run")
    examples = trained()
    assert len(examples) == len(set(examples)) == 24
    weights = weights_bytes(tmp_path / "run", 6)
    for step in (3, 0):
        rewind(tmp_path / "run", step)
        spanloom.run(tmp_path / "run")
        assert weights_bytes(tmp_path / "run", 6) == weights


def test_a_corpus_gets_new_pieces_and_noise_in_a_later_mixture(recipe, corpus, tmp_path, trained):
    overrides = {"tasks.text": {"corpus": corpus, "input_length": 16}, "evaluate.limit": 2, "checkpoints.every": 4}
    spanloom.run(recipe, overrides | {"train": {"task": "text", "steps": 4, "batch_size": 4}}, out=tmp_path / "alone")
    expected = trained()
    phases = [{"task": "text", "steps": 2, "batch_size": 4}, {"task": "mixed"}]
    spanloom.run(recipe, overrides | {"mixtures.mixed.tasks": ["text"], "train": phases}, out=tmp_path / "phases")
    assert trained() == expected


def as_stored_by_0_1_0(run):
    """Remove what that release did not write."""
    for file in [run / "run.json", *run.glob("checkpoints/*/state.json")]:
        document = json.loads(file.read_text())
        file.write_text(json.dumps({key: document[key] for key in document.keys() - {"carries_draws", "task_draws"}}))
        if file.name == "state.json":
            (file.parent / "manifest.json").unlink()
            write_manifest(file.parent)


@pytest.mark.slow
def test_a_run_of_0_1_0_keeps_its_order_in_later_phases_and_after_rewinds(recipe, tmp_path, trained, monkeypatch):
    run = tmp_path / "run"
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_at(patch, 1)
        spanloom.run(recipe, PHASES, out=run)
    as_stored_by_0_1_0(run)
    rewound = shutil.copytree(run, tmp_path / "rewound at once")
    spanloom.run(run)
    examples = trained()
    assert {*examples[:4]} <= {*examples[8:16]} & {*examples[16:]}  # Each mixture starts with the task's first rows.
    weights = weights_bytes(run, 6)
    for folder, step in ((run, 3), (run, 0), (rewound, 0)):
        rewind(folder, step)
        spanloom.run(folder)
        assert weights_bytes(folder, 6) == weights
