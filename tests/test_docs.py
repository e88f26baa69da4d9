"""Checks the links, flags and recipes in the documentation, and runs its examples on small files for a few steps."""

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

PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))}
SHORT_RUN = ["train.steps=2", "evaluate.limit=4", "evaluate.test_limit=4"]


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def shell_block_with(page, text):
    return next(block for block in code_blocks(page, "sh") if text in block)


def anchors(path):
    """Return the link anchor of each heading in a Markdown file."""
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_existing_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), (file, anchor)


@pytest.mark.parametrize("page", PAGES)
def test_commands_flags_and_benchmark_modules_exist(page):
    text = PAGES[page].read_text()
    known_commands = dict(commands())
    inline_commands = re.findall(r"`(spanloom [^`]+)`", text)
    # An indented line continues the command above it.
    shell_lines = re.sub(r"\\?\n +", " ", "".join(code_blocks(page, "sh"))).splitlines()
    for line in inline_commands + shell_lines:
        if re.match(r"spanloom (?!import|-)", line):
            words = line.split()
            command = known_commands.get(" ".join(words[:3])) or known_commands[" ".join(words[:2])]
            known_flags = {flag for parameter in command.params for flag in parameter.opts}
            assert set(re.findall(r"--[\w-]+", line)) <= known_flags, line
    for module in re.findall(r"-m (benchmarks\.\w+)", text):
        assert (ROOT / f"{module.replace('.', '/')}.py").is_file()


@pytest.fixture(scope="module")
def recipe_validator():
    schema = json_schema()
    validator = jsonschema.validators.validator_for(schema)
    validator.check_schema(schema)
    return validator(schema)


@pytest.mark.parametrize("page", PAGES)
def test_yaml_blocks_are_valid_recipes_clusters_or_accelerators(page, recipe_validator, tmp_path):
    file = tmp_path / "block.yaml"
    for block in code_blocks(page, "yaml"):
        file.write_text(block)
        yaml = YAML(typ="safe")
        yaml.allow_duplicate_keys = True  # A block may list several ways to write one key.
        values = yaml.load(block)
        if {"slurm", "kubernetes", "cloud"} & values.keys():
            assert read_cluster(file).launcher
        elif "H100" in values:
            assert values.keys() <= chips(file).keys()
        else:
            has_only_task_keys = page == "data" and "tokenizer" not in values
            recipe_validator.validate({"tasks": {"example": values}} if has_only_task_keys else values)


@pytest.fixture
def run_commands(tmp_path, tiny_model, monkeypatch):
    """Return a function that runs a shell block among the files that the examples name, and returns each output.

    A keyword argument is named after a subcommand. It is a function from that command's arguments to extra ones.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "SECONDS", 0.05)
    for name in ("tickets.csv", "new-tickets.csv"):
        shutil.copy(SHIPPED / "demo-tickets.csv", name)
    documents = "".join(json.dumps({"text": text, "content": f"نص {text}"}) + "\n" for text in prose(300))
    write_files(tmp_path, {"text/a.jsonl": documents, "news/a.json": documents})

    def run(block, **extra_arguments):
        outputs = []
        for line in block.splitlines():
            _, command, *arguments = shlex.split(line.replace("--size 4000", "--size 310"), comments=True)
            if command in extra_arguments:
                arguments += extra_arguments[command](arguments)
            result = CliRunner().invoke(app, [command, *arguments])
            assert result.exit_code == 0, (line, result.exception)
            outputs.append(result.stdout)
        return outputs

    return run


@pytest.mark.slow
def test_readme_quick_start(run_commands, tiny_bert):
    def use_tiny_model(_):
        return [f"model.from={tiny_bert}", "folds=2", "train.steps=2"]

    (session,) = code_blocks("README", "console")
    *_, predictions = run_commands("\n".join(re.findall(r"(?m)^\$ (.*)", session)), run=use_tiny_model)
    assert predictions.splitlines()[0].replace(",queue", "") in session.splitlines()
    assert Path("runs/tickets/report.html").is_file()
    run_commands(f"spanloom plan recipe.yaml {' '.join(use_tiny_model(None))}")


@pytest.mark.slow
def test_t5_pretraining_example_then_fine_tuning_with_the_first_recipe(run_commands):
    def shorten(arguments):
        is_fine_tuning = arguments[0] == "recipe.yaml"
        return ["tasks.triage.allow_unknown=true", *SHORT_RUN] if is_fine_tuning else SHORT_RUN

    Path("recipe.yaml").write_text(code_blocks("recipes", "yaml")[0])
    *_, scores = run_commands(code_blocks("pretraining", "sh")[0], run=shorten)
    assert re.search(r"triage +test +2 +accuracy", scores)


@pytest.mark.slow
def test_python_api_example(run_commands, tiny_model):
    run_commands("spanloom init tickets.csv")
    recipe = Path("recipe.yaml").read_text()
    recipe, replaced = re.subn(r"(?m)^model:.*\n(?: .*\n)*", f"model: {tiny_model}\n", recipe)
    assert replaced == 1
    Path("recipe.yaml").write_text(
        recipe.replace("  tickets:", "  triage:\n    test: 0.1").replace("\nfolds:", "\n# folds:")
    )
    run_commands("spanloom run recipe.yaml train.steps=2 --out runs/b")
    block = code_blocks("commands", "python")[0].replace("size=8000", "size=310").replace(": 50}", ": 4}")
    variables = {}
    exec(block[: block.index("jobs = ")], variables)  # The rest submits to a cluster, which the launchers' tests cover.
    assert sum(variables["shares"][0].values()) == pytest.approx(1)
    assert len(variables["labels"]) == 1
    assert Path(variables["page"]).is_file()
    assert Path(variables["folder"], "model.safetensors").is_file()


def test_pretrain_tiny_bert_recipe(run_commands, bert_corpus):
    command = f"spanloom run pretrain-tiny-bert tasks.text.corpus={bert_corpus} train.steps=10 --out run"
    (scores,) = run_commands(command)
    assert re.search(r"text +validation +10 +masked_lm_loss", scores)


@pytest.mark.slow
def test_bert_pretraining_example(run_commands):
    block = shell_block_with("bert", "camelbert-tiny")
    *_, scores = run_commands(block, run=lambda _: ["train.0.steps=2", "train.1.steps=2", "evaluate.limit=4"])
    assert re.search(r"long +validation +4 +masked_lm_loss", scores)
