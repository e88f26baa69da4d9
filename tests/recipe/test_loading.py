import random
import re
from pathlib import Path

import pytest

from spanloom.errors import InputError
from spanloom.models.architectures import PRESETS
from spanloom.recipe.defaults import with_data_defaults, with_family_defaults
from spanloom.recipe.loading import SHIPPED, errors_located_in, load_recipe, to_yaml

RECIPE = """\
model: google-t5/t5-small
tasks:
  replies:
    train: data/train.tsv
    validation: 0.1
    input: "reply: {text}"
    target: "{gold}"
train:
  epochs: 3
  learning_rate: 1e-3
"""


@pytest.fixture
def load(tmp_path):
    def load(text=RECIPE, *overrides):
        (tmp_path / "r.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
        recipe, document = load_recipe(tmp_path / "r.yaml", overrides)
        with errors_located_in(document):
            return with_family_defaults(recipe, PRESETS["t5-small"])

    return load


def with_task_keys(*lines):
    return RECIPE.replace("train:\n  epochs", "".join(f"    {line}\n" for line in lines) + "train:\n  epochs")


def test_a_scalar_gets_the_type_of_its_key(load):
    recipe = load(with_task_keys("labels: {Yes: No, 007: 1.50, null: true, 1e3: ~}", "where: {lang: no}"), "seed=1e3")
    assert recipe.tasks["replies"].labels == {"Yes": "No", "007": "1.50", "null": "true", "1e3": "~"}
    assert recipe.tasks["replies"].where == {"lang": ["no"]}
    assert (recipe.train[0].learning_rate[0].peak, recipe.seed) == (0.001, 1000)


def test_defaults(load):
    recipe = with_data_defaults(load(RECIPE.partition("train:\n")[0]), lambda phase, epochs: int(100 * epochs), None)
    written = recipe.as_written()
    assert written["model"] == {"from": "google-t5/t5-small", "dropout_rate": 0.1}
    assert written["train"]["optimizer"] == {"name": "adafactor", "scale_parameter": False}
    assert written["train"]["learning_rate"]["schedule"] == "constant"
    assert written["train"]["learning_rate"]["peak"] == 1e-3
    assert (written["train"]["task"], written["train"]["steps"]) == ("replies", 300)
    assert written["checkpoints"]["every"] == 30
    assert (written["evaluate"]["every"], written["evaluate"]["select"]) == (30, "replies/accuracy")
    assert load(RECIPE, "tasks.replies.validation=null").evaluate.select == "last"


def test_a_resolved_recipe_reads_back_as_itself(load):
    text = with_task_keys("labels: {'No': '007', 'null': 'a: b', 'é': '#'}", "where: {lang: ['', 'null']}")
    stages = "train.learning_rate=[{peak: 1e-4, steps: 5}, {schedule: cosine}]"
    recipe = with_data_defaults(load(text, stages, "train.optimizer=adamw"), lambda *_: 50, {})
    assert load(to_yaml(recipe.as_written())) == recipe
    assert recipe.train[0].learning_rate[1].steps == 45


def test_overrides_expand_short_forms_and_replace_alternative_keys(load):
    overrides = ["train.steps=50", "model.dropout_rate=0", "train.learning_rate.warmup=5", "train.batch_tokens=512"]
    recipe = load(RECIPE, *overrides, "tasks.replies.input={a}: {b}=c", "tasks.replies.metrics=[f1_macro, accuracy]")
    phase = recipe.train[0]
    task = recipe.tasks["replies"]
    assert (phase.steps, phase.epochs, phase.batch_size, phase.batch_tokens) == (50, None, None, 512)
    assert (phase.learning_rate[0].peak, phase.learning_rate[0].warmup) == (1e-3, 5)
    assert (recipe.model.source, recipe.model.config_keys) == ("google-t5/t5-small", {"dropout_rate": 0})
    assert (task.input, task.metrics) == ("{a}: {b}=c", ["f1_macro", "accuracy"])
    assert load(RECIPE, "model.preset=t5-1.1-small").model.source is None


def test_paths_are_relative_to_the_recipe_and_override_paths_to_the_current_folder(load, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "local").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    recipe = load(RECIPE.replace("google-t5/t5-small", "local"), "tasks.replies.test=test.tsv")
    task = recipe.tasks["replies"]
    assert (task.train, task.validation) == (str(tmp_path / "data/train.tsv"), 0.1)
    assert (task.test, recipe.model.source) == (str(tmp_path / "elsewhere/test.tsv"), str(tmp_path / "local"))


def test_variables(load, tmp_path):
    text = RECIPE.replace("train.tsv", "${lang}-${seed}.tsv").replace("reply: {text}", "costs ${price}")
    task = load(text + "vars: {lang: en}", "vars.lang=ar", "seed=7").tasks["replies"]
    assert (task.train, task.input) == (str(tmp_path / "data/ar-7.tsv"), "costs ${price}")


def test_anchors_and_merges(load):
    text = RECIPE.replace("  replies:", "  replies: &base")
    text = text.replace("train:\n  epochs", "  other: {<<: *base, test: 0.2}\ntrain:\n  epochs")
    recipe = load(text, "train.task=other")
    assert (recipe.tasks["other"].input, recipe.tasks["other"].test) == ("reply: {text}", 0.2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_recipe_saved_on_windows(load, encoding):
    text = RECIPE.replace("reply:", "réponse:")
    assert load(text.replace("\n", "\r\n").replace("data/", "data\\").encode(encoding)) == load(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RECIPE + "  epocs: 2\n", "r.yaml, line 11: train.epocs: unknown key. Did you mean 'epochs'"),
        (RECIPE + "sweep: {seed: [1]}\n", "line 11: sweep: this command takes one recipe"),
        (RECIPE + "  steps: 5\n", "line 9: train.epochs: give `steps` or `epochs`, not both"),
        (RECIPE + "  epochs: 5\n", "line 11: 'epochs' is given twice"),
        (RECIPE + "  batch_size: many\n", "line 11: train.batch_size: it should be a valid integer; this is 'many'"),
        (RECIPE + "  batch_size: 0\n", "line 11: train.batch_size: it should be greater than or equal to 1"),
        (RECIPE + "  task: reply\n", "line 11: train.task: there is no task 'reply'. Did you mean 'replies'"),
        (RECIPE + "  optimizer: sgd\n", "line 11: train.optimizer: it should be 'adafactor', 'adam', 'adamw'"),
        (RECIPE + "  optimizer: {beta1: 0.5}\n", "train.optimizer.beta1: Adafactor has no such setting"),
        (
            RECIPE + "hardware: {precision: fp16}\n",
            "line 11: hardware.precision: fp16 is refused. .* bfloat16 .* 65504",
        ),
        (RECIPE + "hardware: {devices: 0}\n", "hardware.devices"),
        (RECIPE + "checkpoints: {every: soon}\n", "checkpoints.every: write a number of steps"),
        (RECIPE + "evaluate: {select: replies/bleu}\n", "line 11: evaluate.select: nothing scores"),
        (RECIPE + "mixtures: {a: {tasks: [b]}, b: {tasks: [a]}}\n", "contains itself"),
        (RECIPE + "mixtures: {a: {tasks: [replies]}}\n", "line 9: train.epochs: a mixture has no epochs"),
        (RECIPE + "\tsteps: 5\n", "line 11: .* Indent with spaces"),
        (RECIPE.replace("1e-3", "nan"), "line 10: train.learning_rate: it should be a finite number"),
        (RECIPE.replace("1e-3", "[{peak: 1}, {peak: 2}]"), "train.learning_rate.0: every stage but the last needs"),
        (RECIPE.replace("1e-3", "{schedule: inverse_sqrt}"), "train.learning_rate.warmup: inverse_sqrt decays"),
        (RECIPE.replace('"{gold}"', "{gold}"), "line 7: tasks.replies.target: a template is text. Put it in quotes"),
        (RECIPE.replace('"{gold}"', "gold"), 'line 7: tasks.replies.target: .* Did you mean "{gold}"'),
        (RECIPE.replace('"reply: {text}"', "reply: {text}"), "line 6: this is not valid YAML .* put quotes"),
        (RECIPE.replace('"{gold}"', "“{gold}”"), "line 7: .*curly quotes"),
        (RECIPE.replace('    target: "{gold}"\n', ""), "line 3: tasks.replies.target: this key is needed"),
        (RECIPE.replace("0.1", "10"), "line 5: tasks.replies.validation: a share .* between 0 and 1"),
        (RECIPE.replace("replies", "../x"), "line 3: .* a name is up to 100 letters"),
        (
            RECIPE.replace("google-t5/t5-small", "{from: x, dropoutrate: 0}"),
            "line 1: model.dropoutrate: .* 'dropout_rate'",
        ),
        (RECIPE.replace("google-t5/t5-small", "{preset: t5-huge}"), "line 1: model.preset: unknown preset"),
        (RECIPE.replace("model: google-t5/t5-small\n", ""), "r.yaml: model: this key is needed"),
        (with_task_keys("metrics: [acuracy]"), "line 8: tasks.replies.metrics: .* Did you mean 'accuracy'"),
        (with_task_keys("metrics: [f1]"), "line 8: tasks.replies.metrics: f1 needs two `labels`"),
        (with_task_keys("labels: [spam, ham]", "metrics: [recall:spm]"), "line 9: .* Did you mean 'spam'"),
        (with_task_keys("truncate: body"), "line 8: tasks.replies.truncate: 'body' is not a field"),
        ("- a\n- b\n", "is not a recipe"),
        ("a: &a [*a]\n", "past the limit"),
        ("a: " + "[" * 5000, "past the limit"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "past the limit"),
        ("#" * 300_000, "longer than the limit"),
    ],
    ids=lambda value: value[-40:],
)
def test_a_mistake_names_its_line_and_the_likely_fix(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stps=5", "the override train.stps=5: train.stps: unknown key. Did you mean 'steps'"),
        ("trian.steps=5", "the override trian.steps=5: trian: unknown key. Did you mean 'train'"),
        ("train.epochs.x=5", "train.epochs is a single value"),
        ("steps", "Write KEY=VALUE"),
    ],
)
def test_an_invalid_override_is_named_in_the_error(load, override, message):
    with pytest.raises(InputError, match=message):
        load(RECIPE, override)


def test_a_randomly_edited_recipe_loads_or_raises_an_input_error(load):
    generator = random.Random(0)
    refused = 0
    keys = ["model", "tasks", "tasks.replies", "tasks.replies.labels", "tasks.replies.test", "tasks.replies.input"]
    keys += ["train", "train.optimizer", "train.learning_rate", "mixtures", "mixtures.a", "evaluate.task"]
    keys += ["vars", "seed"]
    values = ["", "1", "x", "[]", "{}", "[[1]]", "{a: {b: c}}", "[null]", "[{}]", "-1", "'", "${seed}", "a\0b"]
    for _ in range(300):
        text = list(RECIPE)
        text[generator.randrange(len(text))] = generator.choice(":{}[]\"' \n&*!#-")
        override = f"{generator.choice(keys)}={generator.choice(values)}"
        for arguments in (["".join(text)], [RECIPE, override]):
            try:
                load(*arguments)
            except InputError:
                refused += 1
    assert 300 < refused < 600


@pytest.mark.parametrize(
    "path",
    [path for path in sorted(SHIPPED.glob("*.yaml")) if "\nsweep:" not in path.read_text()],
    ids=lambda path: path.stem,
)
def test_shipped_recipes_load_by_name(path):
    corpora = [f"tasks.{name}.corpus=corpus" for name in re.findall(r"(\w+): \{corpus: null", path.read_text())]
    config = PRESETS["bert-base" if "masked_lm" in path.read_text() or "bert" in path.stem else "t5-small"]
    recipe = with_family_defaults(load_recipe(path.stem, corpora)[0], config)
    assert all(corpora or task.dataset or Path(task.train).is_file() for task in recipe.tasks.values())


def test_keys_under_the_name_of_a_built_in_task_override_its_settings():
    name = "circa_v100_0_expln_nli_relaxed_unmatched948"
    recipe, _ = load_recipe("circa-small", ["vars.kind=unmatched", "seed=948", f"tasks.{name}.input_length=64"])
    task = recipe.tasks[name]
    assert recipe.train[0].task == name
    assert (task.dataset, task.split_seed, task.input_length) == ("circa/unmatched", 948, 64)
