"""A pytorch_model.bin is loaded once, and memory-mapped if its format allows."""

import gc
import shutil
import weakref

import pytest
import torch
from safetensors.torch import load_file

import spanloom
from spanloom.errors import InputError
from spanloom.sources.model_source import find_model
from tests.helpers import load_spanloom


def pickled_copy(model, folder, **options):
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load_file(model / "model.safetensors"), folder / "pytorch_model.bin", **options)
    return folder


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("family", ["tiny_bert", "tiny_model"])
def test_each_command_loads_the_file_once(family, is_zip, request, recipe, tmp_path, monkeypatch):
    model = pickled_copy(request.getfixturevalue(family), tmp_path / "model", _use_new_zipfile_serialization=is_zip)
    mapped = []
    load = torch.load
    monkeypatch.setattr(torch, "load", lambda *args, **keys: mapped.append(keys["mmap"]) or load(*args, **keys))
    spanloom.run(recipe, [f"model={model}", "train.steps=1"], out=tmp_path / "run")
    assert mapped == [is_zip]
    gc.collect()
    spanloom.export(model, out=tmp_path / "export")
    assert mapped == [is_zip] * 2


def test_the_content_is_released_once_the_tensors_have_been_read(tiny_bert, tmp_path):
    source = find_model(pickled_copy(tiny_bert, tmp_path / "model", _use_new_zipfile_serialization=False))
    tensor = weakref.ref(source.tensors(source.config)["bert.embeddings.word_embeddings.weight"]())
    gc.collect()
    assert tensor() is None


def test_a_file_that_holds_no_named_tensors_is_refused(tiny_bert, tmp_path):
    model = pickled_copy(tiny_bert, tmp_path / "model")
    torch.save([torch.zeros(1)], model / "pytorch_model.bin")
    with pytest.raises(InputError, match="it holds a list"):
        load_spanloom(model)
