"""Tests of `spanloom import bert`."""

import json
import shlex

import pytest
from typer.testing import CliRunner

from spanloom.cli.app import app
from spanloom.compat.google_bert import import_bert
from spanloom.corpus.folder import Corpus
from spanloom.errors import InputError
from spanloom.progress import SILENT
from spanloom.sources.lookup import find_tokenizer
from tests.helpers import json_lines, prose, weights_bytes

CONFIG = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
CONFIG |= {"hidden_act": "gelu", "hidden_dropout_prob": 0.2, "max_position_embeddings": 64, "type_vocab_size": 2}
CONFIG |= {"vocab_size": 110, "directionality": "bidi"}
BASE_FLAGS = (
    "--bert_config_file=bert_config.json --max_seq_length 32 --num_train_steps=4 --num_warmup_steps=1 --do_train"
)


@pytest.fixture
def workdir(tiny_bert, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bert_config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "vocab.txt").write_text("\n".join(find_tokenizer(tiny_bert).pieces) + "\n")
    (tmp_path / "text.txt").write_text("\n\n".join(prose(200)))
    return tmp_path


def test_the_camelbert_pretraining_command_is_imported(workdir):
    flags = """--input_file=gs://camelbert/data/tfrecord_wp-30k_msl-512/MSA* --output_dir=gs://camelbert/model/long
        --init_checkpoint=gs://camelbert/model/short/model.ckpt-900000 --do_train=True --do_eval=True
        --bert_config_file=bert_config.json --train_batch_size=256 --max_seq_length=512 --max_predictions_per_seq=80
        --num_train_steps=5000000 --num_warmup_steps=10000 --save_checkpoints_steps=1000 --keep_checkpoint_max=1000
        --learning_rate=1e-4 --use_tpu --tpu_name=camel-bert-1 --num_tpu_cores=8"""
    job = import_bert(flags.split())
    assert job.recipe["model"] == {"from": "gs://camelbert/model/short/checkpoints/900000"}
    assert job.out == "gs://camelbert/model/long"
    assert job.recipe["train"]["learning_rate"] == {"schedule": "bert", "peak": 1e-4, "warmup": 10_000, "steps": 5e6}
    assert (job.recipe["train"]["batch_size"], job.recipe["tasks"]["text"]["max_predictions"]) == (256, 80)
    assert {"--use_tpu", "--tpu_name", "--num_tpu_cores", "--input_file"} <= job.ignored.keys()
    assert "TFRecords are not read" in job.text and "spanloom corpus TEXT" in job.text
    with pytest.raises(InputError, match=r"TFRecords are not read.*spanloom corpus"):
        job.execute(SILENT)


@pytest.mark.slow
def test_the_printed_commands_give_the_same_result_as_the_run_flag(workdir):
    def run_cli(*arguments):
        result = CliRunner().invoke(app, list(arguments), catch_exceptions=False)
        assert result.exit_code == 0
        return result.stdout

    def follow(printed):
        (workdir / "recipe.yaml").write_text(printed)
        for line in printed.splitlines():
            if line.startswith("#   spanloom"):
                run_cli(*shlex.split(line.removeprefix("#   spanloom")))

    flags = ["import", "bert", *BASE_FLAGS.split(), "--input_file=text.txt", "--vocab_file=vocab.txt"]
    follow(run_cli(*flags, "--output_dir=a"))
    scores = json.loads(run_cli(*flags, "--output_dir", "b", "--run", "--json"))["scores"]
    assert weights_bytes(workdir / "a", 4) == weights_bytes(workdir / "b", 4)
    config = json.loads((workdir / "b/model/config.json").read_text())
    assert (config["hidden_act"], config["hidden_dropout_prob"], config["hidden_size"]) == ("gelu_new", 0.2, 16)
    assert len(Corpus(workdir / "b-corpus").sentence_ends(0)) == sum(text.count("\n") + 1 for text in prose(200))

    run_cli(*flags, "--output_dir=a", "--num_train_steps=8", "--do_lower_case", "--run")
    assert json_lines(workdir / "a/train.jsonl")[-1]["learning_rate"] == pytest.approx(5e-5 / 8)
    follow(run_cli(*flags, "--output_dir=a", "--num_train_steps=10"))
    assert json_lines(workdir / "a/train.jsonl")[-1]["learning_rate"] == pytest.approx(5e-5 / 10)
    evaluated = import_bert([*flags[2:], "--output_dir=b", "--nodo_train", "--do_eval"]).execute(SILENT)
    assert evaluated["scores"][0]["value"] == scores[0]["value"]
    from_checkpoint = [
        *BASE_FLAGS.split(),
        "--output_dir=c",
        "--corpus=b-corpus",
        "--init_checkpoint=b/model.ckpt-4",
        "--random_seed=1",
    ]
    assert import_bert(from_checkpoint).execute(SILENT)["train"]["steps"] == 4


@pytest.mark.parametrize("spelling", ["--X", "-X", "--X=True", "--X true", "--noX --X"])
def test_boolean_flags_are_spelled_as_in_absl(workdir, spelling):
    job = import_bert([*BASE_FLAGS.split(), *spelling.replace("X", "do_whole_word_mask").split(), "--output_dir=a"])
    assert job.recipe["tasks"]["text"]["whole_word"] is True


@pytest.mark.parametrize(
    ("extra_flags", "message"),
    [
        ("--learning_rat=1", "Did you mean '--learning_rate'"),
        ("--train_batch_size=many", "can't be 'many'"),
        ("--nodo_train=true", "has no flag --nodo_train"),
        ("stray", "has no flag stray"),
        ("--max_eval_steps", "needs a value"),
        ("--vocab_file=vocab.txt --nodo_lower_case", "treated as uncased"),
        ("--do_train=False", "Give --do_train"),
        ("--init_checkpoint=uncased/bert_model.ckpt", "TensorFlow checkpoint.*convert_bert"),
        ("--bert_config_file=none.json", "none.json"),
    ],
)
def test_invalid_flags_are_rejected(workdir, extra_flags, message):
    with pytest.raises(InputError, match=message):
        import_bert([*BASE_FLAGS.split(), "--output_dir=a", *extra_flags.split()])
