"""Tests of `spanloom import cerebras`."""

import json
import shlex
import subprocess
import sys

import pytest

from spanloom.compat.cerebras import import_cerebras
from spanloom.corpus.folder import Corpus
from spanloom.errors import InputError
from spanloom.progress import SILENT
from spanloom.recipe.loading import load_recipe
from spanloom.training.schedules import learning_rate
from tests.helpers import prose, write_files

PARAMS = """
train_input:
    data_processor: "T5DynamicDataProcessor"
    src_vocab_file: "./data/vocab.txt"
    src_data_dir: "./data/train"
    extra_ids: 100
    src_max_sequence_length: 24
    tgt_max_sequence_length: 8
    shuffle: True
    batch_size: 4
    num_workers: 8
eval_input: {src_data_dir: ./data/validation, batch_size: 5, src_vocab_file: ./data/vocab.txt}
model:
    d_model: 32
    d_ff: 64
    d_kv: 8
    num_heads: 2
    encoder_num_hidden_layers: 2
    decoder_num_hidden_layers: 1
    use_t5_layer_norm: False
    layer_norm_epsilon: 1.0e-5
    enable_vts: True
    mystery: 1
optimizer:
    optimizer_type: "AdamW"
    correct_bias: True
    learning_rate:
        - {scheduler: "Linear", initial_learning_rate: 0.0, end_learning_rate: 0.0001, steps: 10}
        - {scheduler: "Linear", initial_learning_rate: 0.0001, end_learning_rate: 0.00001, steps: 90}
    weight_decay_rate: 0.01
    max_gradient_norm: 1.0
    grad_accum_steps: 3
runconfig: {max_steps: 4, log_steps: 1, checkpoint_steps: 2, eval_steps: 2, seed: 1}
"""


@pytest.fixture
def import_job(tmp_path, tokenizer, monkeypatch):
    """Write data in Cerebras's layout, and return a function that imports PARAMS with `old` replaced by `new`."""
    monkeypatch.chdir(tmp_path)
    lines = [" ".join(tokenizer.pieces[id_] for id_ in ids) + "\n" for ids in tokenizer.plain_ids(prose(60))]
    files = {"data/vocab.txt": "\n".join(["<s>", *reversed(tokenizer.pieces)])}
    for split, split_lines in (("train", lines[:40]), ("validation", lines[40:])):
        files |= {
            f"data/{split}/a.txt": "".join(split_lines),
            f"data/{split}/meta.dat": f"a.txt {len(split_lines)}\n",
            f"data/{split}/old.txt": "x",
        }
    write_files(tmp_path, files)

    def import_params(mode="train", old="", new="", checkpoint=None):
        (tmp_path / "params.yaml").write_text(PARAMS.replace(old, new))
        return import_cerebras("params.yaml", mode, "out", checkpoint, None, True, None, {})

    return import_params


def test_the_recipe_has_the_settings_of_the_file_and_lists_every_ignored_key(import_job, tmp_path):
    imported = import_job()
    (tmp_path / "recipe.yaml").write_text(imported.text)
    recipe = load_recipe("recipe.yaml")[0]
    (train,) = recipe.train
    model = recipe.model.config_keys
    assert (model["norm"], model["num_decoder_layers"], model["tie_word_embeddings"]) == ("layer", 1, True)
    assert (train.steps, train.batch_size, train.clip_norm, train.optimizer.eps, recipe.seed) == (4, 12, 1, 1e-6, 1)
    rates = [learning_rate(train.learning_rate, step) for step in (0, 5, 10, 55, 200)]
    assert rates == pytest.approx([0, 5e-5, 1e-4, 5.5e-5, 1e-5])
    assert (recipe.tasks["text"].documents, recipe.evaluate.limit, recipe.checkpoints.every) == ("apart", 10, 2)
    ignored_keys = [
        "extra_ids",
        "tgt_max_sequence_length",
        "shuffle",
        "num_workers",
        "src_vocab_file",
        "enable_vts",
        "mystery",
    ]
    assert [key.rpartition(".")[2] for key in imported.ignored] == ignored_keys
    assert all(key in imported.text for key in ignored_keys)


def test_inverse_square_root_and_adafactor(import_job):
    stages = PARAMS[PARAMS.index('"AdamW"') : PARAMS.index("    weight_decay_rate")]
    new = "adafactor\n    learning_rate: {scheduler: InverseSquareRootDecay, warmup_steps: 100, scale: 0.5}\n"
    (train,) = load_recipe(import_job("train", stages, new).recipe)[0].train
    assert [learning_rate(train.learning_rate, step) for step in (0, 100, 400)] == pytest.approx([0.05, 0.05, 0.025])
    assert (train.optimizer.name, train.optimizer.scale_parameter) == ("adafactor", True)


@pytest.mark.slow
def test_each_mode_runs_on_preprocessed_cerebras_folders(import_job, tmp_path):
    with pytest.raises(InputError, match="holds no run to score"):
        import_job("eval").execute(SILENT, validate_only=True)
    assert import_job().execute(SILENT, validate_only=True) is None and not (tmp_path / "out").exists()
    corpus = Corpus(tmp_path / "out-corpus")
    documents = [corpus.tokens(0)[end - 3 : end] for end in corpus.document_ends(0)]
    assert len(documents) == 40 and all(text.endswith(".") for text in corpus.tokenizer.decode(documents))
    trained = import_job().execute(SILENT)
    assert len((tmp_path / "out/eval/validation/text-metrics.jsonl").read_text().splitlines()) == 1
    for checkpoint in (None, "out/checkpoints/4"):
        scores = import_job("eval", checkpoint=checkpoint).execute(SILENT)["scores"]
        assert [score["value"] for score in scores] == [score["value"] for score in trained["scores"]]
    other_scores = import_job("eval", "./data/validation", "./data/train").execute(SILENT)["scores"]
    assert other_scores[0]["value"] != trained["scores"][0]["value"]
    import_job("train_and_eval", "max_steps: 4", "max_steps: 8").execute(SILENT)
    assert len((tmp_path / "out/eval/validation/text-metrics.jsonl").read_text().splitlines()) == 3


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("mystery: 1", "use_ffn_bias: True", r"line 23: model\.use_ffn_bias: .* supports only False"),
        ('"AdamW"', "Lamb", "supports AdamW, Adam and Adafactor"),
        ('"Linear", initial_learning_rate: 0.0,', "OneCycle,", "supports Constant, Linear"),
        ("batch_size: 4", "batch_size: many", "line 10: train_input.batch_size"),
        ("runconfig:", "run:", "runconfig: this section is required"),
    ],
)
def test_unsupported_or_invalid_params_are_rejected(import_job, old, new, message):
    with pytest.raises(InputError, match=message):
        import_job("train", old, new)


@pytest.mark.slow
def test_the_command_accepts_cerebras_flags_and_prints_a_working_corpus_command(import_job):
    def run_cli(*arguments):
        return subprocess.run([sys.executable, "-m", "spanloom", *arguments], capture_output=True, text=True)

    command = shlex.split(import_job().text.splitlines()[1])[2:]
    assert json.loads(run_cli(*command, "--json", "--workers", "1").stdout)["counts"]["held_out_documents"] == 20
    flags = ["import", "cerebras", "-p", "params.yaml", "--mode", "train", "--model_dir", "out", "-cpu"]
    result = run_cli(*flags, "--cs_ip", "x", "--appliance", "--validate_only", "--run")
    assert "The job is valid" in result.stdout and "Ignored --cs_ip: it is for Cerebras hardware" in result.stderr
    assert run_cli(*flags, "--modeldir", "x").returncode == 2


@pytest.mark.parametrize("section", ["train_input", "eval_input", "model", "optimizer", "runconfig"])
@pytest.mark.parametrize("value", ["[{batch_size: 5}]", "[]", "text"])
def test_a_section_that_is_no_mapping_is_named(import_job, section, value):
    with pytest.raises(InputError, match=f"line \\d+: {section}: write one section"):
        import_job("train", f"\n{section}:", f"\n{section}: {value}\nunused:")


@pytest.mark.parametrize("stage", ["[[1]]", "[{scheduler: InverseSquareRootDecay, warmup_steps: 1e999}]"])
def test_a_malformed_schedule_is_named(import_job, stage):
    with pytest.raises(InputError, match=r"optimizer\.learning_rate\.0"):
        import_job("train", "    learning_rate:\n", f"    learning_rate: {stage}\n    unused:\n")


def test_no_bias_correction_unless_it_is_asked_for(import_job):
    names = [
        import_job("train", "correct_bias: True", new).recipe["train"]["optimizer"]["name"]
        for new in ("", "correct_bias: True")
    ]
    assert names == ["bert_adam", "adamw"]


def test_a_sentencepiece_model_is_used_only_if_it_matches_the_vocabulary_file(
    import_job, tiny_model, t5_small, tmp_path
):
    (tmp_path / "data/other.model").write_bytes((t5_small / "spiece.model").read_bytes())
    assert import_job().corpus["tokenizer"].endswith("vocab.txt")
    (tmp_path / "data/z.model").write_bytes((tiny_model / "spiece.model").read_bytes())
    (tmp_path / "data/tokenizer_config.json").write_text('{"extra_ids": 10}')
    assert "z.model, because it has the pieces of vocab.txt" in import_job().text
