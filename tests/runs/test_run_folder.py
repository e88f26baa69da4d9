"""Which files count as part of a run, and are therefore uploaded when the run is at a URL."""

import pytest

from spanloom.runs.folder import RunFolder

RUN_FILES = [
    "run.json",
    "results.json",
    "archive.json",
    "recipe.yaml",
    "report.html",
    "train.jsonl",
    "checkpoints/4/weights/rank-0.safetensors",
    "eval/test/task-000004.json",
    "model/config.json",
    "tensorboard/events.out.tfevents.1",
    "trained/0123/keys.u8",
    "rewound/1/train.jsonl",
]
OTHER_FILES = [
    "NOTES.md",
    "run_json",
    "run.json/notes",
    "model",
    "model/.config.json.partial",
    "checkpoints/notes.txt",
    "checkpoints/best/config.json",
    "damaged/4/state.json",
    "wandb/debug.log",
    "lease.json",
    ".seat",
]


@pytest.mark.parametrize("name", RUN_FILES + OTHER_FILES)
def test_the_file_pattern_matches_only_the_files_of_the_run(name, tmp_path):
    assert bool(RunFolder(tmp_path).file_pattern().fullmatch(name)) == (name in RUN_FILES)


def test_a_path_added_to_the_layout_is_matched(tmp_path):
    folder = RunFolder(tmp_path)
    assert not folder.file_pattern().fullmatch("adapter/weights.safetensors")
    folder.adapter = tmp_path / "adapter"
    assert folder.file_pattern().fullmatch("adapter/weights.safetensors")
