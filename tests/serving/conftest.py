"""A running server for each kind of model, started on first use and shared by a module's tests."""

from contextlib import ExitStack
from functools import cache

import pytest

from tests.helpers import TINY_1_1, write_tiny_model
from tests.serving.servers import KINDS, TAGS, serving, write_model

ENCODERS = {
    "label": {"kind": "label", "labels": KINDS, "template": "kind: {text}"},
    "pair": {"kind": "label", "labels": KINDS, "template": ["the {subject}", "{body}"]},
    "released": {"kind": "label", "labels": KINDS},
    "labels": {"kind": "labels", "labels": KINDS, "template": "{text}"},
    "number": {"kind": "number", "template": "{text}"},
    "tags": {"kind": "tags", "labels": TAGS, "template": "{words}"},
    "parts of speech": {"kind": "tags", "labels": ["NOUN", "VERB", "DET"], "template": "{words}"},
    "released tags": {"kind": "tags", "labels": TAGS},
    "entities": {"kind": "entities", "labels": TAGS, "template": "{text}"},
    "span": {"kind": "span", "template": ["{query}", "{passage}"], "no_answer_threshold": 99},
    "abstains": {"kind": "span", "template": ["{question}", "{context}"], "no_answer_threshold": -99},
    "released span": {"kind": "span"},
    "masks": {},
}
GENERATORS = {
    "text": {"template": "say: {text}"},
    "written label": {"labels": KINDS, "template": "kind: {text}"},
    "declared label": {"kind": "label", "labels": KINDS, "template": "kind: {text}"},
    "written span": {"kind": "span", "template": "{question} in {context}"},
}


@pytest.fixture(scope="session")
def model_of(tmp_path_factory, tiny_bert):
    untied = write_tiny_model(tmp_path_factory.mktemp("untied"), TINY_1_1)  # A random tied model writes only padding.

    @cache
    def write(name):
        base = tiny_bert if name in ENCODERS else untied
        return write_model(tmp_path_factory.mktemp("served"), base, **(ENCODERS | GENERATORS)[name])

    return write


@pytest.fixture(scope="module")
def server_of(model_of):
    with ExitStack() as stack:
        yield cache(lambda name: stack.enter_context(serving(model_of(name))))
