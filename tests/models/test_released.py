"""Tests of the addresses of Google's released checkpoints."""

import pytest

import spanloom
from spanloom.errors import InputError
from spanloom.models.released import hub_name
from tests.helpers import write_files


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("large", "google-t5/t5-large"),
        ("large/model.ckpt-1000700", "google-t5/t5-large"),
        ("3B/", "google-t5/t5-3b"),
        ("t5.1.1.xl", "google/t5-v1_1-xl"),
        ("t5x/t5_1_1_small/checkpoint_1000000", "google/t5-v1_1-small"),
        ("t5x/t5_1_1_lm100k_base", "google/t5-base-lm-adapt"),
        ("mt5/small", "google/mt5-small"),
        ("t5x/flan_t5_base/checkpoint_1184000", "google/flan-t5-base"),
    ],
)
def test_released_checkpoints_are_recognized_by_their_old_addresses(address, name):
    assert hub_name(f"gs://t5-data/pretrained_models/{address}") == name


def test_other_tensorflow_and_t5x_checkpoints_are_refused_with_a_hint_to_convert_them(tmp_path, t5_small):
    assert spanloom.load("gs://t5-data/pretrained_models/small")._source.folder == t5_small
    write_files(tmp_path, {"tf/model.ckpt-5.index": "", "tf/checkpoint": "", "x/checkpoint_5/checkpoint": ""})
    addresses = [f"file://{tmp_path}/tf", "gs://t5-data/pretrained_models/large/model.ckpt-1020700"]
    for model in [*addresses, *(tmp_path / name for name in ("tf", "tf/model.ckpt-5", "x", "x/checkpoint_5"))]:
        with pytest.raises(InputError, match=r"convert_t5x_checkpoint_to_pytorch\.py"):
            spanloom.load(model)
