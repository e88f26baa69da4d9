"""Tests of expanding a sweep into its members and running them."""

import json
import signal

import pytest

import spanloom
from spanloom import InputError, SpanloomError, Stopped
from spanloom.recipe.loading import parse_recipe
from spanloom.sweeps.members import find_members
from tests.helpers import snapshot, stop_at, weights_bytes, write_csv, write_files

pytestmark = pytest.mark.slow

SHORT_RUN = ["train.steps=4", "checkpoints.every=2"]


def add_sweep(recipe, section):
    recipe.write_text(f"{recipe.read_text()}sweep:\n{section}")
    return recipe


def member_names(recipe, *overrides):
    return [member.name for member in find_members(recipe, overrides)]


def test_members_are_every_combination_under_readable_names(recipe, tmp_path, monkeypatch):
    add_sweep(
        recipe,
        "  variants: {a: {}, b: {train: {steps: 3}, tasks.kinds.train: sub/x.csv}}\n"
        "  seed: [1, 2]\n  train.learning_rate: [1e-3]\n",
    )
    monkeypatch.chdir("/")
    members = find_members(recipe, ["train.batch_size=2"])
    assert [member.name for member in members] == [
        f"{variant}_seed-{seed}_learning_rate-1e-3" for variant in "ab" for seed in (1, 2)
    ]
    last = parse_recipe(members[-1].document)
    assert (last.seed, last.train[0].steps, last.train[0].batch_size) == (2, 3, 2)
    assert last.tasks["kinds"].train == str(tmp_path / "sub/x.csv") and last.tasks["kinds"].input == "kind: {text}"
    assert member_names(recipe, "seed=7", "sweep.variants.b=null") == ["a_seed-7_learning_rate-1e-3"]
    assert member_names(recipe, "sweep=null", "sweep.model=[org/m, other/m, org/n]")[::2] == ["model-m", "model-n"]
    assert len({*member_names(recipe, "sweep=null", "sweep.model=[org/m, other/m]")}) == 2


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("  train.stepz: [1, 2]\n", r"stepz-1: .*recipe.yaml, line 16: train.stepz: unknown key. Did you mean 'steps'"),
        ("  train.steps: [1, many]\n", "steps-many: .*line 16"),
        ("  seed: [1, 1]\n", "each of them once"),
        ("  variants: {'../up': {}}\n", "names folders"),
        ("  variants: {a: {after: b}, b: {}}\n", "name a variant above this one"),
        (f"  seed: {list(range(40))}\n  train.steps: {list(range(1, 41))}\n", "1,600 runs, and the limit is 1,000"),
    ],
    ids=range(6),
)
def test_a_mistake_in_any_member_is_rejected_before_the_first_starts(recipe, tmp_path, section, message):
    with pytest.raises(InputError, match=message):
        spanloom.run(add_sweep(recipe, section), out=tmp_path / "sweep")
    assert not (tmp_path / "sweep").exists()


def test_a_sweep_resumes_and_each_member_matches_the_standalone_run(recipe, tmp_path, monkeypatch):
    spanloom.run(recipe, [*SHORT_RUN, "seed=2"], out=tmp_path / "alone")
    with monkeypatch.context() as patch, pytest.raises(Stopped, match="0 of 2 members"):
        stop_at(patch, 3, signal.SIGUSR1)
        spanloom.run(add_sweep(recipe, "  seed: [1, 2]\n"), SHORT_RUN, out=tmp_path / "sweep")
    assert not (tmp_path / "sweep/seed-2").exists()
    recipe.unlink()
    results = spanloom.run(tmp_path / "sweep")
    assert weights_bytes(tmp_path / "sweep/seed-2", 4) == weights_bytes(tmp_path / "alone", 4)
    assert results == json.loads((tmp_path / "sweep/results.json").read_text())
    assert [(run["name"], run["seeds"]) for run in results["comparison"]["runs"]] == [("sweep", 2)]
    before = snapshot(tmp_path / "sweep")
    assert spanloom.run(tmp_path / "sweep") == results and snapshot(tmp_path / "sweep") == before


@pytest.mark.parametrize("parallel", [1, pytest.param(2, marks=pytest.mark.long)])
def test_a_sweep_continues_after_a_failed_member_and_starts_one_from_another(recipe, tmp_path, parallel):
    variants = "bad: {tasks.kinds.train: gone.csv}, good: {}, lost: {after: bad}, next: {after: good}"
    priced = [*SHORT_RUN, "hardware.price_per_hour=3600"]
    with pytest.raises(SpanloomError, match=r"(?s)2 of 4 members failed.*gone.csv.*starts from bad") as caught:
        spanloom.run(
            add_sweep(recipe, f"  variants: {{{variants}}}\n"), priced, out=tmp_path / "sweep", parallel=parallel
        )
    assert caught.value.exit_code == 2
    assert [member["state"] for member in caught.value.results["members"]] == ["failed", "finished"] * 2
    good = caught.value.results["members"][1]["results"]
    assert good["cost"] == pytest.approx(good["wall_seconds"] / parallel, abs=0.002)
    assert f"from: {tmp_path}/sweep/good" in (tmp_path / "sweep/next/recipe.yaml").read_text()
    assert "next" in (tmp_path / "sweep/report.html").read_text()


def test_a_recipe_with_no_train_section_only_scores_each_member_of_another_sweep(recipe, tmp_path):
    trained = spanloom.run(add_sweep(recipe, "  seed: [1, 2]\n"), SHORT_RUN, out=tmp_path / "first")
    only_scoring = ["train=null", f"model={tmp_path / 'first'}", "evaluate.split=[validation, test]"]
    scored = spanloom.run(recipe, only_scoring, out=tmp_path / "second")
    for scored_member, trained_member in zip(scored["members"], trained["members"], strict=True):
        assert (
            scored_member["results"]["scores"] == trained_member["results"]["scores"]
            and not scored_member["results"]["train"]["steps"]
        )
    member = tmp_path / "second/seed-2"
    assert not (member / "checkpoints").exists() and (member / "report.html").is_file()
    assert spanloom.run(member) == scored["members"][1]["results"]
    with pytest.raises(InputError, match="is a sweep, and 2 of its members agree"):
        spanloom.run(recipe, [*only_scoring, "sweep=null", "sweep.evaluate.beams=[1, 2]"], out=tmp_path / "third")
    with pytest.raises(InputError, match="only scores a model as it is"):
        spanloom.run(recipe, ["sweep=null", "train=null", "model.preset=t5-small"], out=tmp_path / "fourth")


def test_a_sweep_stored_at_a_url_can_be_resumed_and_compared(recipe, store):
    spanloom.run(
        add_sweep(recipe, "  variants: {a: {}, b: {train: null}}\n"), ["sweep.variants.a.train.steps=2"], out=store
    )
    assert [member["state"] for member in spanloom.run(store)["members"]] == ["finished"] * 2
    assert [score["baseline"] for score in spanloom.compare(store, baseline="b")["scores"]] == ["b", None]


def test_the_shipped_grids_have_their_members():
    circa = {member.name: parse_recipe(member.document) for member in find_members("circa-grid", [])}
    assert len(circa) == 30
    zero_shot = circa["zero-shot_kind-unmatched_seed-948"]
    assert (zero_shot.tasks["replies"].dataset, zero_shot.tasks["replies"].split_seed) == ("circa/unmatched", 948)
    assert zero_shot.train[0].task == "esnli_and_cos_e_to_circa_zero_shot"
    assert not any(parse_recipe(member.document).trains for member in find_members("t5-sizes", []))
    assert member_names("t5-sizes-c4", "tasks.c4.corpus=c") == ["small", "base", "large", "xl", "xxl"]


def test_a_scaled_down_camelbert_sweep_is_planned_and_run(bert_corpus, tmp_path):
    write_csv(tmp_path / "texts.csv", ["text", "label"], [(f"the {n} fox", "ab"[n % 2]) for n in range(30)])
    write_files(tmp_path, {"tags.conll": "".join(f"the O\nfox{n} B-X\n\n" for n in range(9))})
    tiny = {"preset": "bert-tiny", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    overrides = {"tasks.short.corpus": bert_corpus, "sweep.variants.pretrain.model": tiny}
    overrides |= {
        f"sweep.variants.pretrain.train.{phase}.{key}": 2 for phase in "01" for key in ("steps", "batch_size")
    }
    overrides |= {f"sweep.variants.{name}": None for name in ("dialect", "poetry", "pos")}
    overrides |= {"tasks.sentiment.train": tmp_path / "texts.csv", "tasks.ner.train": tmp_path / "tags.conll"}
    planned = spanloom.plan("camelbert-fractions", overrides, on="T4", only="*-1-2")["members"]
    finished = spanloom.run("camelbert-fractions", overrides, out=tmp_path / "study", only="*-1-2")["members"]
    assert [member["name"] for member in finished] == [
        "pretrain_fraction-1-2",
        "sentiment_fraction-1-2",
        "ner_fraction-1-2",
    ]
    assert [member["parameters"] for member in planned] == [member["results"]["parameters"] for member in finished]
    assert len(find_members("camelbert-fractions", overrides)) == 15


def test_a_rejected_change_or_a_selection_of_members_leaves_the_sweep_intact(recipe, tmp_path):
    results = spanloom.run(add_sweep(recipe, "  seed: [1, 2]\n"), SHORT_RUN, out=tmp_path / "sweep")
    with pytest.raises(SpanloomError, match="other settings"):
        spanloom.run(tmp_path / "sweep", ["train.batch_size=3"])
    assert spanloom.run(tmp_path / "sweep", only="seed-2") == results


def test_no_member_starts_from_an_unfinished_run(recipe, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_at(patch, 3, signal.SIGUSR1)
        spanloom.run(add_sweep(recipe, "  seed: [1]\n"), SHORT_RUN, out=tmp_path / "first")
    with pytest.raises(InputError, match="first/seed-1, which has not finished"):
        spanloom.run(recipe, [f"model={tmp_path / 'first'}"], out=tmp_path / "second")
