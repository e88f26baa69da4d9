"""The end of a run does not wait forever for Weights & Biases."""

from unittest.mock import Mock

import wandb

from spanloom.runs.settings import WandbSettings
from spanloom.runs.tracker import WandbTracker


def test_finishing_has_a_time_limit_and_says_how_to_send_the_rest(tmp_path, monkeypatch, log_text):
    run = Mock(finish=Mock(side_effect=TimeoutError), settings=Mock(sync_dir="wandb/run-1"))
    monkeypatch.setattr(wandb, "init", Mock(return_value=run))
    tracker = WandbTracker(WandbSettings(project="trial"), tmp_path, "id", "name", {})
    tracker.add(1, {"loss": 1.0})
    tracker.close()
    settings = wandb.init.call_args.kwargs["settings"]
    assert settings.finish_timeout > 0 and settings.finish_timeout_raises
    assert "wandb sync wandb/run-1" in log_text()
