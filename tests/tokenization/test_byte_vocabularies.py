"""ByT5's bytes and CodeT5's byte-level BPE: their files, their default lengths and their corpora."""

import json
import shutil

import pytest
import tokenizers
import transformers

import spanloom
from spanloom.errors import InputError
from spanloom.models.t5.config import T5
from spanloom.recipe.loading import load_recipe
from spanloom.sources.lookup import find_tokenizer
from spanloom.sources.model_source import find_model
from spanloom.tasks.corpus_settings import SpanCorruptionSettings
from spanloom.tasks.span_corruption import SpanCorruptionExamples
from spanloom.tokenization.pipelines import template_processor
from spanloom.tokenization.tokenizer import BYTES, UNIGRAM, WRAPPED_BPE, Tokenizer
from tests.encoder_decoders import CODE, SENTINELS, flagged, write_family
from tests.helpers import write_csv, write_files
from tests.tokenization.test_word_cache import assert_same_ids


@pytest.fixture(scope="module")
def byt5(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("byt5"), "byt5")


@pytest.fixture(scope="module")
def codet5(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("codet5"), "codet5")


@pytest.fixture(params=["byt5", "codet5"])
def folder(request):
    return request.getfixturevalue(request.param)


def test_each_byte_has_its_value_plus_three_as_its_id(byt5):
    text = "".join(chr(code) for code in (*range(0x900), *range(0x1000, 0x110000, 0x1000)) if code != 0xD800)
    tokenizer = find_tokenizer(byt5)
    assert tokenizer.plain_ids([text]) == [[byte + 3 for byte in text.encode()]]
    assert tokenizer.decode(tokenizer.plain_ids([text])) == [text]
    assert tokenizer.plain_ids(["<gap_0><gap_10><extra_id_0><extra_id_124>"]) == [[258, 248, 259, 383]]
    assert not set(tokenizer.sentinel_ids) & {byte + 3 for byte in text.encode()}  # Or they could not be generated.


def test_the_word_cache_gives_the_same_ids(folder):
    assert_same_ids(find_tokenizer(folder))


def test_a_tokenizer_that_transformers_extended_and_saved_keeps_its_ids(folder, tmp_path):
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    reference.add_tokens(["[new]", "[newer]"])
    reference.save_pretrained(tmp_path)
    text = "a [newer] <extra_id_3> b <unk> [new]"
    tokenizer = find_tokenizer(tmp_path)
    assert tokenizer.plain_ids([text]) == [reference.encode(text, add_special_tokens=False)]
    assert tokenizer.spec == find_tokenizer(folder).spec


def test_the_files_of_older_versions_of_transformers_give_the_same_ids(codet5, tmp_path):
    shutil.copytree(codet5, tmp_path, dirs_exist_ok=True)
    expected = find_tokenizer(codet5)
    roles = {"mask_token": flagged("<mask>", True), "additional_special_tokens": [flagged(t, True) for t in SENTINELS]}
    files = {
        "tokenizer_config.json": {"tokenizer_class": "RobertaTokenizer", "eos_token": flagged("</s>")},
        "special_tokens_map.json": roles,
        "added_tokens.json": {"[new]": expected.size},
    }
    write_files(tmp_path, {name: json.dumps(content) for name, content in files.items()})
    text = "a <extra_id_3> b <mask> </s> c"
    assert find_tokenizer(tmp_path).plain_ids([f"{text}[new]"]) == [[*expected.plain_ids([text])[0], expected.size]]


def test_the_hub_is_asked_for_the_files_that_such_a_model_has(folder, server):
    server.files |= {f"/owner/model/resolve/main/{path.name}": path.read_bytes() for path in folder.iterdir()}
    expected = find_tokenizer(folder).fingerprint
    assert find_tokenizer("owner/model").fingerprint == find_model("owner/model").tokenizer.fingerprint == expected


def test_the_models_config_alone_can_say_that_it_reads_bytes(tmp_path):
    write_files(tmp_path, {"config.json": '{"model_type": "t5", "tokenizer_class": "ByT5Tokenizer"}'})
    tokenizer = find_tokenizer(tmp_path)
    assert (tokenizer.spec, tokenizer.size) == (BYTES, 384)


def test_a_stored_pipeline_that_does_not_wrap_its_texts_stays_so(codet5):
    pipeline = find_tokenizer(codet5).pipeline()
    assert Tokenizer(pipeline, T5.tokenizers).spec == WRAPPED_BPE
    pipeline["post_processor"] = template_processor("$A </s>", "$A </s> $B </s>", {"</s>": 2})
    assert Tokenizer(pipeline, T5.tokenizers).spec == UNIGRAM


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("merges.txt", None, "there is no merges.txt beside it"),
        ("vocab.json", "{", "vocab.json"),
        (
            "tokenizer_config.json",
            '{"tokenizer_class": "GPT2Tokenizer"}',
            "GPT2Tokenizer, which needs a tokenizer.json",
        ),
        ("tokenizer_config.json", '{"added_tokens_decoder": {"9000": {"content": "[new]"}}}', "has the id 9000"),
    ],
)
def test_files_that_would_give_other_ids_are_refused(codet5, tmp_path, name, content, message):
    shutil.copytree(codet5, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).unlink()
    write_files(tmp_path, {name: content} if content else {})
    with pytest.raises(InputError, match=message):
        find_tokenizer(tmp_path)


@pytest.mark.slow
def test_robertas_real_vocabulary_files_give_the_ids_of_its_tokenizer_json(tmp_path):
    released = find_tokenizer("FacebookAI/roberta-base")
    tokenizers.Tokenizer.from_str(json.dumps(released.pipeline())).model.save(str(tmp_path))
    texts = [CODE, "It's naïve,  中文 🙂 </s> #1"]
    assert Tokenizer.load(tmp_path).plain_ids(texts) == released.plain_ids(texts)


def corrupted_examples(model, folder, **settings):
    write_files(folder, {"text.jsonl": [{"text": f"{CODE} {number}"} for number in range(60)]})
    spanloom.build_corpus(folder / "text.jsonl", tokenizer=model, out=folder / "corpus")
    task = SpanCorruptionSettings(corpus=str(folder / "corpus"), **settings)
    corpus = task.open()
    return corpus, SpanCorruptionExamples(corpus, "train", task)


def test_a_corpus_keeps_line_breaks_and_indentation(folder, tmp_path):
    corpus, _ = corrupted_examples(folder, tmp_path)
    assert corpus.tokenizer.decode([corpus.tokens(0)])[0].count(CODE) == 60


def test_the_gaps_in_bytes_are_marked_from_the_last_byte_down(byt5, tmp_path):
    _, examples = corrupted_examples(byt5, tmp_path, input_length=1024, mean_span_length=20)
    example = examples.example(0, 0)
    for ids in (example.input, example.target):
        assert ids[ids > 240].tolist() == list(range(258, 249, -1))
    assert (len(example.input), len(example.target)) == examples.longest == (1024, 189)


def test_corrupted_inputs_and_targets_are_wrapped_within_the_limit(codet5, tmp_path):
    corpus, examples = corrupted_examples(codet5, tmp_path, input_length=32)
    example = examples.example(0, 0)
    assert [corpus.tokenizer.pieces[id_] for id_ in example.target[[0, 1, -1]]] == ["<s>", "<extra_id_0>", "</s>"]
    assert example.input[[0, -1]].tolist() == [1, 2]
    assert (len(example.input), len(example.target)) == examples.longest and examples.longest[0] == 32


@pytest.mark.parametrize(("keys", "input_length"), [({}, 1024), ({"input_length": 512}, 512)])
def test_the_default_limits_for_bytes_are_higher(byt5, tmp_path, log_text, keys, input_length):
    rows = write_csv(tmp_path / "rows.csv", ["text", "copy"], [(f"{n}{'ж' * 400}", "ж" * 300) for n in range(4)])
    task = {"train": str(rows), "input": "{text}", "target": "{copy}"} | keys
    recipe = {"model": str(byt5), "tasks": {"copy": task}, "train": {"steps": 1, "batch_size": 1}}
    spanloom.run(recipe, out=tmp_path / "run")
    stored = load_recipe(tmp_path / "run")[0].tasks["copy"]
    assert (stored.input_length, stored.target_length) == (input_length, 1024)
    assert "each token is a byte" in log_text()
    assert ("input_length=802 would keep them whole" in log_text()) == bool(keys)
