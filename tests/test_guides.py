"""Runs every command of every guide, in order, on small files with tiny models and a few steps."""

import gzip
import json
import re
import shlex
import shutil
import subprocess
import tomllib
from contextlib import ExitStack
from pathlib import Path

import pytest
from typer.testing import CliRunner

from spanloom.cli.app import app
from spanloom.estimates import timing
from spanloom.recipe.loading import SHIPPED
from tests.helpers import prose, sentences, write_csv, write_files
from tests.serving.servers import serving_command, write_model
from tests.surface import ROOT

pytestmark = pytest.mark.slow
FEW_ROWS = ["evaluate.limit=4", "evaluate.test_limit=4"]
SHORT_RUN = ["train.steps=2", *FEW_ROWS]


@pytest.fixture
def follow(tmp_path, tiny_model, tiny_bert, monkeypatch):
    """Return a function that follows a guide in an empty folder, and returns the output of each command.

    A YAML block is written to the file that its first line names. `extra` maps a command and its first argument to
    more arguments.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "SECONDS", 0.05)
    monkeypatch.setenv("SPANLOOM_JOBS", str(tmp_path / "jobs"))
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]

    def shrink(text, encoder):
        text = re.sub(r"google(-t5)?/[\w-]*t5-\w+", str(tiny_model), text)
        text = re.sub(r"(google-bert|distilbert)/[\w-]+", str(encoder), text)
        return re.sub(r"--size \d+", "--size 200", text)

    def run(guide, extra, encoder=tiny_bert):
        outputs = []
        page = shrink((ROOT / f"docs/guides/{guide}.md").read_text(), encoder)
        with ExitStack() as servers:
            for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
                if language == "yaml":
                    Path(block.split()[1]).write_text(block)
                for line in block.splitlines() if language == "sh" else []:
                    program, *arguments = shlex.split(line)
                    if program == "pip":
                        assert re.fullmatch(r"spanloom\[(\w+)]", arguments[1])[1] in extras
                    elif arguments[0] == "serve":
                        _, url = servers.enter_context(serving_command(*arguments[1:]))
                    elif program == "curl":
                        options = ["--silent", "--fail", "--noproxy", "*"]
                        outputs.append(subprocess.check_output([program, *options, url, *arguments[1:]], text=True))
                    else:
                        result = CliRunner().invoke(app, [*arguments, *extra.get(" ".join(arguments[:2]), [])])
                        assert result.exit_code == 0, (line, result.exception, result.stderr)
                        outputs.append(result.stdout)
        return outputs

    return run


def write_tickets(model):
    for name in ("tickets.csv", "new-tickets.csv"):
        shutil.copy(SHIPPED / "demo-tickets.csv", name)
    task = {"train": "tickets.csv", "validation": 0.1, "test": 0.1, "input": "{subject} {body}", "target": "{queue}"}
    return json.dumps({"model": str(model), "tasks": {"tickets": task}, "train": {"steps": 2}})


def test_every_guide_has_a_test():
    assert all(f"test_{path.stem}" in globals() for path in ROOT.glob("docs/guides/*.md"))


def test_classify(follow, tiny_bert):
    write_tickets(tiny_bert)
    _, scores, *_ = follow("classify", {"run recipe.yaml": [f"model={tiny_bert}", "train.steps=2", "folds=2"]})
    assert re.search(r"tickets +folds", scores) and "tfidf" in scores
    assert Path("suspects.xlsx").is_file() and Path("sorted.xlsx").is_file()


def test_entities(follow, tmp_path):
    rows = [{"text": text, "label": [[0, len(text.split()[0]), kind]]} for text, kind in sentences(60)]
    write_files(tmp_path, {"marked.jsonl": rows, "texts.txt": "the old fox\na plum\n"})
    scores, predictions = follow("entities", {"run entities.yaml": SHORT_RUN})
    assert re.search(r"names +test +2 +entity_f1", scores)
    assert [type(json.loads(line)) for line in predictions.splitlines()] == [list, list]


def test_answers(follow, tmp_path, tiny_bert):
    rows = [{"question": kind, "context": text, "answers": [text.split()[-1]]} for text, kind in sentences(60)]
    write_files(tmp_path, {"questions.jsonl": rows})
    write_csv(tmp_path / "new-questions.csv", ["question", "context"], [("animal", "the old fox")])
    reader = write_model(tmp_path / "reader", tiny_bert, "span", ["start", "end"])
    *_, scores, prediction = follow("answers", {"run answers.yaml": SHORT_RUN}, reader)
    assert re.search(r"answers +test +2 +squad_f1", scores)
    assert json.loads(prediction)["answer"] in "the old fox"


def test_summarise(follow, tmp_path):
    write_csv(tmp_path / "articles.csv", ["article", "summary"], sentences(80))
    write_csv(tmp_path / "new-articles.csv", ["article"], [["the old fox"]])
    _, scores, *_ = follow("summarise", {"run summarise.yaml": SHORT_RUN})
    assert re.search(r"summaries +test +2 +rougeLsum", scores)
    assert Path("summaries.csv").read_text().startswith("article,prediction")
    assert Path("summary-adapter/adapter_config.json").is_file()


def test_pretrain(follow, tmp_path):
    write_files(tmp_path, {"text/a.jsonl": [{"text": text} for text in prose(300)]})
    write_csv(tmp_path / "labelled.csv", ["text", "label"], sentences(60))
    *_, comparison = follow("pretrain", {"run pretrain-small-encoder": SHORT_RUN, "run tune.yaml": SHORT_RUN})
    assert "pretrained" in comparison and "fresh" in comparison


@pytest.mark.usefixtures("public_data")
def test_studies(follow, tmp_path, tiny_model):
    documents = "".join(json.dumps({"text": text, "content": f"نص {text}"}) + "\n" for text in prose(300))
    archive = gzip.compress(documents.encode())
    write_files(
        tmp_path, {"news/a.json": documents, "c4/c4-train.0.json.gz": archive, "c4/c4-validation.0.json.gz": archive}
    )
    circa = [f"model={tiny_model}", "train.batch_size=4", *SHORT_RUN]
    c4 = ["model.num_layers=1", "model.num_decoder_layers=1", "tasks.c4.input_length=32"]
    phases = [f"train.{phase}.{key}=2" for phase in (0, 1) for key in ("steps", "batch_size")]
    extra = {
        "run circa-baseline": circa,
        "run circa-premise-only": circa,
        "run t5-sizes": [f"model={tiny_model}", "evaluate.task=superglue/copa", "evaluate.limit=2"],
        "run c4-small": [*c4, "train.batch_size=1", *SHORT_RUN],
        "run camelbert": ["model.preset=bert-tiny", *phases, *FEW_ROWS],
    }
    _, _, comparison, sizes, _, t5, _, _, bert = follow("studies", extra)
    assert "answer-only" in comparison and "t5-base" in sizes
    assert re.search(r"c4 +validation +2 +loss", t5) and re.search(r"long +validation +4 +masked_lm_loss", bert)


def test_cluster(follow, tiny_bert):
    """Real jobs are tested in tests/launch, on a Slurm of its own."""
    Path("recipe.yaml").write_text(write_tickets(tiny_bert))
    plan, script, *_ = follow("cluster", {"submit recipe.yaml": ["--dry-run"]})
    assert "A100" in plan and "#SBATCH" in script and "module load cuda" in script


def test_ship(follow, tiny_bert):
    Path("recipe.yaml").write_text(write_tickets(tiny_bert))
    assert CliRunner().invoke(app, ["run", "recipe.yaml", "--out", "runs/tickets"]).exit_code == 0
    scores, reply, _ = follow("ship", {})
    assert "Computed in int8" in scores
    assert sum(label["score"] for label in json.loads(reply)[0]) == pytest.approx(1)
    assert Path("tickets-onnx/onnx/model.onnx").is_file()
