"""What the manual shows is run, on small files and for a few steps."""

import json
import re
import shlex
import shutil
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML
from typer.testing import CliRunner

from spanloom.cli.app import app
from spanloom.estimates import timing
from spanloom.estimates.accelerators import chips
from spanloom.launch.settings import read_cluster
from spanloom.recipe.json_schema import json_schema
from spanloom.recipe.loading import SHIPPED
from tests.helpers import prose, write_files
from tests.surface import ROOT, commands

PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def anchors(path):
    titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES)
def test_links_options_and_recipes_are_real(page, tmp_path):
    text, known = PAGES[page].read_text(), dict(commands())
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)
    shown = [
        *re.findall(r"`(spanloom [^`]+)`", text),
        *re.sub(r"\\?\n +", " ", "".join(blocks(page, "sh"))).splitlines(),
    ]
    for line in (line for line in shown if re.match(r"spanloom (?!import|-)", line)):
        command = known.get(" ".join(line.split()[:3])) or known[" ".join(line.split()[:2])]
        assert {*re.findall(r"--[\w-]+", line)} <= {flag for own in command.params for flag in own.opts}, line
    for module in re.findall(r"-m (benchmarks\.\w+)", text):
        assert (ROOT / f"{module.replace('.', '/')}.py").is_file()
    for block in blocks(page, "yaml"):
        (file := tmp_path / "block.yaml").write_text(block)
        (yaml := YAML(typ="safe")).allow_duplicate_keys = True  # A block may list ways to write one key.
        values = yaml.load(block)
        if {"slurm", "kubernetes", "cloud"} & values.keys():
            assert read_cluster(file).launcher_settings
        elif "H100" in values:
            assert values.keys() <= chips(file).keys()
        else:
            is_of_a_task = page == "data" and "tokenizer" not in values
            jsonschema.validate({"tasks": {"own": values}} if is_of_a_task else values, json_schema())


@pytest.fixture
def follow(tmp_path, tiny_model, monkeypatch):
    """A function that runs the commands of a block, with a tiny model for a released one, and returns their outputs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "SECONDS", 0.05)
    for name in ("tickets.csv", "new-tickets.csv"):
        shutil.copy(SHIPPED / "demo-tickets.csv", name)
    documents = "".join(json.dumps({"text": own, "content": f"نص {own}"}) + "\n" for own in prose(300))
    write_files(tmp_path, {"text/a.jsonl": documents, "news/a.json": documents})

    def run(block, **smaller):
        outputs = []
        for line in block.splitlines():
            _, verb, *words = shlex.split(line.replace("--size 4000", "--size 310"), comments=True)
            result = CliRunner().invoke(app, [verb, *words, *smaller.get(verb, lambda _: [])(words)])
            assert result.exit_code == 0, (line, result.exception)
            outputs.append(result.stdout)
        return outputs

    return run


BRIEF = ["tasks.triage.allow_unknown=true", "train.steps=2", "evaluate.limit=4", "evaluate.test_limit=4"]


def test_the_first_steps(follow, tiny_model):
    def tiny(_):
        return [f"model={tiny_model}", "tokenizer.add=missing", *BRIEF[1:]]

    block = next(own for own in blocks("README", "sh") if "spanloom init" in own)
    *_, table = follow(block, plan=tiny, run=tiny)
    assert table.splitlines()[0].endswith(",prediction") and Path("runs/a/report.html").is_file()


@pytest.mark.slow
def test_pretraining_t5_and_the_recipe_of_the_readme_on_it(follow):
    Path("recipe.yaml").write_text(blocks("README", "yaml")[0])
    *_, scores = follow(blocks("pretraining", "sh")[0], run=lambda words: BRIEF[words[0] != "recipe.yaml" :])
    assert re.search(r"triage +test +2 +accuracy", scores)


@pytest.mark.slow
def test_the_python_verbs(follow, tiny_model):
    follow("spanloom init tickets.csv")
    recipe = Path("recipe.yaml").read_text()
    recipe = re.sub(r"(?m)^model: \S+", f"model: {tiny_model}", recipe)
    Path("recipe.yaml").write_text(recipe.replace('  "tickets":', "  triage:"))
    follow("spanloom run recipe.yaml train.steps=2 --out runs/b")
    block = blocks("commands", "python")[0].replace("size=8000", "size=310").replace(": 50}", ": 4}")
    exec(block[: block.index("jobs = ")], names := {})  # The tests of the launchers have the clusters to submit to.
    assert sum(names["shares"][0].values()) == pytest.approx(1) and len(names["labels"]) == 1
    assert Path(names["page"]).is_file() and Path(names["folder"], "model.safetensors").is_file()


def test_the_recipe_that_won_the_race_to_a_loss(follow, bert_corpus):
    (scores,) = follow(f"spanloom run pretrain-tiny-bert tasks.text.corpus={bert_corpus} train.steps=10 --out run")
    assert re.search(r"text +validation +10 +masked_lm_loss", scores)


@pytest.mark.slow
def test_pretraining_bert(follow):
    block = next(own for own in blocks("bert", "sh") if "camelbert-tiny" in own)
    *_, scores = follow(block, run=lambda _: ["train.0.steps=2", "train.1.steps=2", "evaluate.limit=4"])
    assert re.search(r"long +validation +4 +masked_lm_loss", scores)
