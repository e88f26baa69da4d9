import json
import re

import pytest
import torch
import transformers

import spanloom
from spanloom.errors import InputError
from spanloom.readers.files import TextFile
from spanloom.readers.rows import TableFormat
from spanloom.recipe.starter import starter_recipe
from spanloom.sources.lookup import find_tokenizer
from spanloom.sources.model_source import find_model
from spanloom.tasks.encoder_inputs import encode_for_encoder
from spanloom.tasks.loading import load_splits
from spanloom.tasks.settings import Prompt, TaskSettings
from spanloom.tasks.template import Template
from tests.helpers import WORDS, json_lines, load_spanloom, prose, sentences, write_csv, write_files

KIND_OF = {word: kind for kind, words in WORDS.items() for word in words}
ROWS = sentences(240)
TRAIN = {"steps": 60, "batch_size": 16, "learning_rate": 3e-3}


def tags_of(text):
    return [f"B-{KIND_OF[word]}" if word in KIND_OF else "O" for word in text.split()]


def conll(rows, line="{word} X {tag}"):
    blocks = (
        [
            line.format(at=at, word=w, tag=t)
            for at, (w, t) in enumerate(zip(text.split(), tags_of(text), strict=True), 1)
        ]
        for text, _ in rows
    )
    return "".join("\n".join(block) + "\n\n" for block in blocks)


@pytest.fixture
def tasks(tmp_path):
    def topics(text):
        return "; ".join(word for word in ("old", "new") if word in text.split())

    rows = [(text, kind, topics(text), list(WORDS).index(kind) + 0.5) for text, kind in ROWS]
    table = {
        "train": str(write_csv(tmp_path / "rows.csv", ["text", "kind", "topics", "size"], rows)),
        "validation": 0.2,
    }
    (tmp_path / "rows.conll").write_text(conll(ROWS))
    return {
        "label": table | {"input": "kind: {text}", "target": "{kind}"},
        "pair": table | {"input": ["the {topics}", "{text}"], "target": "{kind}", "labels": list(WORDS)},
        "labels": table | {"input": "{text}", "target": "{topics}", "predicts": "labels"},
        "number": table | {"input": "{text}", "target": "{size}", "metrics": ["pearson_corrcoef", "rmse"]},
        "tags": {
            "train": str(tmp_path / "rows.conll"),
            "validation": 0.2,
            "input": "{words}",
            "target": "{tags}",
            "metrics": ["entity_f1", "accuracy"],
        },
    }


def run(model, task, out, **sections):
    recipe = {"model": str(model), "tasks": {"own": task}, "train": TRAIN, "checkpoints": {"every": 30}}
    return spanloom.run(recipe | {"hardware": {"device": "cpu", "precision": "fp32"}} | sections, out=out)


def card_prints(folder, monkeypatch):
    monkeypatch.chdir(folder)
    printed = []
    exec(re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)[1], {"print": printed.append})
    return printed[0]


@pytest.mark.parametrize("kind", ["label", "pair", "labels", "number", "tags"])
@pytest.mark.parametrize("family", ["tiny_bert", "tiny_roberta", "tiny_distilbert"])
def test_each_head_learns_and_its_export_says_the_same_in_transformers(
    family, kind, tasks, request, tmp_path, monkeypatch
):
    out = tmp_path / "run"
    results = run(request.getfixturevalue(family), tasks[kind], out, train=TRAIN | {"steps": 120})
    assert results["scores"][0]["value"] > 70
    assert spanloom.evaluate(out)["scores"][0]["value"] == results["scores"][0]["value"]
    assert spanloom.run(out) == results

    lines = json_lines(out / f"eval/validation/own-{results['best_step']:06}.jsonl")[:8]
    assert spanloom.load(out / "model").predict([line["input"] for line in lines])[0][:5] == lines[0]["output"][:5]
    auto = (
        transformers.AutoModelForTokenClassification
        if kind == "tags"
        else transformers.AutoModelForSequenceClassification
    )
    model, tokenizer = auto.from_pretrained(out / "model"), transformers.AutoTokenizer.from_pretrained(out / "model")
    for line in lines:
        cells = line["input"]
        texts = (f"the {cells['topics']}", cells["text"]) if kind == "pair" else (cells["inputs_pretokenized"],)
        encoded = tokenizer(*texts, return_tensors="pt")
        logits, names = model(**encoded).logits[0].detach(), model.config.id2label
        if kind == "tags":
            firsts = [encoded.word_to_tokens(word).start for word in range(len(cells["words"]))]
            assert [names[at] for at in logits[firsts].argmax(1).tolist()] == line["output"].split()
        elif kind == "number":
            assert float(line["output"]) == pytest.approx(logits.item(), abs=1e-4)
        else:
            shares = logits.sigmoid() if kind == "labels" else logits.softmax(0)
            assert line["probabilities"] == pytest.approx(
                dict(zip(names.values(), shares.tolist(), strict=True)), abs=1e-4
            )
    assert card_prints(out / "model", monkeypatch)


@pytest.mark.parametrize("kind", ["label", "pair", "labels", "number", "tags"])
def test_the_same_declaration_runs_on_t5(kind, tasks, tiny_model, tmp_path):
    results = run(tiny_model, tasks[kind] | {"allow_unknown": True}, tmp_path / "run", train={"steps": 2})
    assert results["scores"][0]["examples"] == pytest.approx(48, abs=2)


def test_the_defaults_are_berts_and_are_pinned(tasks, tiny_bert, tmp_path):
    run(tiny_bert, tasks["label"], tmp_path / "run", train={"steps": 20})
    settings = json.loads((tmp_path / "run/run.json").read_text())["settings"]
    expected = {"optimizer.name": "adamw", "learning_rate.peak": 3e-5, "learning_rate.warmup": 2, "clip_norm": 1}
    assert {key: settings[f"train.{key}"] for key in expected} == expected
    assert settings["tasks.own.input_length"] == 66 and settings["model.dropout_rate"] == 0.1
    assert spanloom.run(tmp_path / "run", ["train.steps=30"])["train"]["steps"] == 30


def test_the_lowest_error_is_selected(tasks, tiny_bert, tmp_path):
    results = run(
        tiny_bert,
        tasks["number"] | {"predicts": "number", "metrics": ["rmse"]},
        tmp_path / "run",
        checkpoints={"every": 10},
    )
    history = json_lines(tmp_path / "run/eval/validation/own-metrics.jsonl")
    assert results["best_step"] == min(history, key=lambda line: line["rmse"])["step"] != 10


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.conll", "-DOCSTART- -X- O\n\n" + conll(ROWS[:30])),
        ("a.txt", "\ufeff" + conll(ROWS[:30], "{word} {tag} ").replace("\n", "\r\n").rstrip()),
        ("a.txt", conll(ROWS[:30], "{word}\t{tag}").replace("\n\n", "\n\t\n\n")),
        (
            "a.conllu",
            "# a\n"
            + conll(ROWS[:30], "{at}\t{word}\t_\t{tag}" + "\t_" * 6).replace(
                "\n\n", "\n\n# text = x\n1-2\tx" + "\t_" * 8 + "\n", 9
            ),
        ),
        ("a.jsonl", [{"words": text.split(), "tags": tags_of(text)} for text, _ in ROWS[:30]]),
        ("a.csv", "words,tags\n" + "".join(f"{text},{' '.join(tags_of(text))}\n" for text, _ in ROWS[:30])),
    ],
    ids=range(6),
)
def test_tags_in_any_form_give_the_same_examples(name, content, tasks, tiny_bert, tmp_path):
    write_files(tmp_path, {name: content, "clean.conll": conll(ROWS[:30])})
    for file in (name, "clean.conll"):
        run(tiny_bert, tasks["tags"] | {"train": str(tmp_path / file)}, tmp_path / f"{file}-run", train={"steps": 1})
    first, second = (
        json.loads((tmp_path / f"{file}-run/run.json").read_text())["fingerprints"] for file in (name, "clean.conll")
    )
    assert first["tasks.own.train"] == second["tasks.own.train"]


def test_every_word_gets_a_tag_however_long_the_sentence(tasks, tiny_bert, tmp_path):
    run(tiny_bert, tasks["tags"] | {"input_length": 8}, tmp_path / "run", train={"steps": 2})
    model = spanloom.load(tmp_path / "run")
    assert len(model.predict({"words": ["apple", "\u200f", "10 000", "e" * 40, *["fox"] * 50]}).split()) == 54
    (tmp_path / "new.conll").write_text("# id = 1\nthe\nfox\n\n#\n")
    lines = list(model.predict_file(TextFile(tmp_path / "new.conll"))[1])
    assert [re.sub(r" (O|B-\w+)$", " TAG", line) for line in lines] == [
        "# id = 1",
        "the TAG",
        "fox TAG",
        "",
        "# TAG",
        "",
    ]
    forms = {"a.txt": "{word} X {tag}", "a.tsv": "{word}\t{tag}", "a": "{word}"}
    for name, text in ((name, conll(ROWS[:3], line)) for name, line in forms.items()):
        lines = model.predict_file(TextFile(tmp_path / name, content=text.encode()))[1]
        assert [re.sub(r"\s\S+$", "", line) for line in lines] == text.splitlines()
    lines = model.predict_file(TextFile(tmp_path / "a.txt", content=b"the fox\na saw\n"))[1]
    assert [len(line.split()) for line in lines] == [2, 2]


def test_a_pair_is_cut_at_its_longer_field_and_keeps_its_frame(tiny_bert):
    prompt, tokenizer = (
        Prompt(input=["{a}", "the {b}"], input_length=20, predicts="label"),
        find_model(tiny_bert).tokenizer,
    )
    ((framed,),) = encode_for_encoder([Template(prompt.input).render({"a": "a " * 50, "b": "fox"})], prompt, tokenizer)
    second = [*tokenizer.encode(["the fox"])[0].ids, tokenizer.end_id]
    assert len(framed.ids) == 20 and framed.ids[-framed.second_length - 1 :] == [tokenizer.end_id, *second]


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("label", {"target": "{text}"}, "different targets"),
        ("label", {"metrics": ["rouge1"]}, "BERT writes none"),
        ("label", {"explanation": "{topics}"}, "BERT writes no text"),
        ("label", {"input_length": 67}, "positions for 66"),
        ("label", {"predicts": "number", "metrics": ["rmse"]}, r"line \d+: the task predicts a number"),
        ("label", {"where": {"kind": "tool"}}, "needs two labels"),
        ("label", {"predicts": "tags"}, r"line \d+: there are \d words and 1 tags"),
        ("tags", {"target": "{words}"}, "entities need tags such as"),
        ("tags", {"metrics": ["bleu"]}, "not for a task that predicts tags"),
    ],
)
def test_what_an_encoder_cannot_do_is_refused(kind, changes, message, tasks, tiny_bert, tmp_path):
    with pytest.raises(InputError, match=message):
        run(tiny_bert, tasks[kind] | changes, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_keys_and_objectives_of_the_other_family_are_refused(
    tasks, tiny_bert, tiny_model, corpus, bert_corpus, tmp_path
):
    for model, task, message in [
        ({"from": str(tiny_bert), "d_model": 8}, tasks["label"], "BERT has no such key"),
        ({"from": str(tiny_model), "hidden_size": 8}, tasks["label"], "T5 has no such key"),
        ({"from": str(tiny_model), "dropout": 0.1}, tasks["label"], "Did you mean 'dropout_rate'"),
        (str(tiny_model), {"corpus": str(corpus), "objective": "masked_lm"}, "masked_lm is for encoders"),
        (str(tiny_bert), {"corpus": str(bert_corpus), "objective": "span_corruption"}, "needs a decoder"),
        ({"preset": "bert-tiny"}, {"corpus": str(corpus)}, "--kind wordpiece"),
    ]:
        with pytest.raises(InputError, match=message):
            spanloom.run({"model": model, "tasks": {"own": task}, "train": TRAIN}, out=tmp_path / "run")
    with pytest.raises(InputError, match="It has no classifier"):
        spanloom.evaluate(tiny_bert, recipe={"tasks": {"own": tasks["label"]}})


def test_tasks_of_a_mixture_share_the_classifier_and_keep_to_their_own_labels(tasks, tiny_bert, tmp_path):
    two = {"kinds": tasks["label"], "sizes": tasks["label"] | {"input": "{text}", "target": "{size}"}}
    recipe = {"model": str(tiny_bert), "tasks": two, "mixtures": {"all": {"tasks": list(two)}}, "train": {"steps": 2}}
    spanloom.run(recipe, out=tmp_path / "run")
    assert spanloom.load(tmp_path / "run", task="sizes").probabilities(["fox"])[0].keys() == {"0.5", "1.5", "2.5"}
    assert json_lines(tmp_path / "run/eval/validation/kinds-000002.jsonl")[0]["probabilities"].keys() == WORDS.keys()
    same = {name: own | {"input": "{text}"} for name, own in two.items()}
    spanloom.run(recipe | {"tasks": same}, out=tmp_path / "same")
    with pytest.raises(InputError, match="Choose with --task"):
        spanloom.load(tmp_path / "same").predict("fox")
    with pytest.raises(InputError, match="one classifier"):
        spanloom.run(recipe | {"tasks": two | {"sizes": tasks["tags"]}}, out=tmp_path / "other")


def test_a_classifier_from_elsewhere_is_scored_by_its_labels_names(tasks, tiny_bert, tmp_path, log_text):
    expected = run(tiny_bert, tasks["label"], tmp_path / "run")["scores"][0]["value"]
    model, path = tmp_path / "run/model", tmp_path / "run/model/config.json"
    (model / "spanloom.json").unlink()

    def score(names, **keys):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"id2label": dict(enumerate(names))}))
        return spanloom.evaluate(model, recipe={"tasks": {"own": tasks["label"] | keys}})["scores"][0]["value"]

    assert score(["ANIMAL", "FRUIT", "TOOL"], labels=list(WORDS)) == expected > 60
    assert score(["LABEL_0", "LABEL_1", "LABEL_2"], labels=sorted(WORDS)) == expected and "have no names" in log_text()
    for names, keys in [(["ANIMAL", "FRUIT", "TOOL"], {}), (["a", "b", "c"], {"labels": list(WORDS)})]:
        with pytest.raises(InputError, match="`labels`"):
            score(names, **keys)


def test_a_column_without_any_label_gives_no_score(tasks, tiny_bert, tmp_path):
    blank = write_csv(tmp_path / "new.csv", ["text", "topics"], [("old fox", ""), ("a saw", "")])
    results = run(tiny_bert, tasks["labels"] | {"test": str(blank)}, tmp_path / "run", train={"steps": 1})
    assert {score["split"] for score in results["scores"]} == {"validation"}


@pytest.mark.parametrize("family", ["tiny_bert", "tiny_roberta", "tiny_distilbert"])
def test_masked_lm_learns_and_fills_in(family, request, tmp_path, monkeypatch):
    start, out = request.getfixturevalue(family), tmp_path / "run"
    write_files(tmp_path, {"text.jsonl": [{"text": text} for text in prose(500)]})
    spanloom.build_corpus(tmp_path / "text.jsonl", tokenizer=start, normalizer="english,nfkc", out=tmp_path / "corpus")
    results = run(start, {"corpus": str(tmp_path / "corpus"), "input_length": 32}, out, train=TRAIN)
    scores = {score["metric"]: score["value"] for score in results["scores"]}
    heads = ["masked_lm", "next_sentence"] if family == "tiny_bert" else ["masked_lm"]
    assert list(scores) == [f"{head}_{name}" for head in heads for name in ("loss", "accuracy")]
    assert scores["masked_lm_loss"] < json_lines(out / "train.jsonl")[0]["loss"] - 0.7 * (family == "tiny_bert") - 0.4
    assert spanloom.evaluate(out / "model", limit=999)["scores"][0]["value"] == pytest.approx(scores["masked_lm_loss"])
    assert find_model(out).tokenizer.rules == ["nfkc"]

    fill, model = transformers.pipeline("fill-mask", str(out / "model")), spanloom.load(out)
    best = fill(f"the {fill.tokenizer.mask_token} very")[0]
    assert model.predict("the [MASK] very") == best["token_str"].strip()
    assert model.probabilities(["the [MASK] very"])[0][best["token_str"].strip()] == pytest.approx(
        best["score"], abs=1e-4
    )
    assert "2:" in list(model.probabilities(["[MASK] a [MASK]"])[0])[-1]
    assert len(card_prints(out / "model", monkeypatch)) == 5
    with pytest.raises(InputError, match="no input has one"):
        model.predict("the a very")


@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"]
)
@pytest.mark.slow
def test_released_tokenizers_give_their_own_ids_here_and_after_an_export(name, tmp_path):
    tokenizer, pair = find_tokenizer(name), {"a": "Hello, wörld!  سَأل المسؤول", "b": "It's 中文 (3.5)."}
    tokenizer.save(tmp_path)
    prompt = Prompt(input=["{a}", "{b}"], predicts="label")
    ((framed,),) = encode_for_encoder([Template(prompt.input).render(pair)], prompt, tokenizer)
    for source in (name, tmp_path):
        expected = transformers.AutoTokenizer.from_pretrained(source)(*pair.values())
        assert framed.ids == expected.input_ids
        assert sum(expected.get("token_type_ids", [])) == framed.second_length * (tokenizer.spec.token_types)
    pieces = torch.tensor(tokenizer.begins_word)[tokenizer.encode([" an unbelievablish thing, yes"])[0].ids]
    assert pieces.sum() == 5 < len(pieces)


@pytest.mark.parametrize(
    ("cell", "labels", "expected"),
    [
        ([0, 1, 0], ["a", "b", "c"], "b"),
        ("[1.0, 0.0, 1.0]", ["a", "b", "c"], "a, c"),
        ([0, 1], ["a", "b", "c"], "a, b"),
        ([0, 1], {"0": "a", "1": "b"}, "a, b"),
        ("['b', 'a']", None, "a, b"),
        ("b|a; b", None, "a, b"),
        (["x, y"], {"x, y": "a"}, "a"),
        ([0, 1, 0], None, InputError),
        (["x, y"], None, InputError),
    ],
)
def test_several_labels_as_people_write_them(cell, labels, expected, tmp_path):
    write_files(tmp_path, {"a.jsonl": [{"x": "text", "y": cell}]})
    keys = {"train": str(tmp_path / "a.jsonl"), "input": "{x}", "target": "{y}", "predicts": "labels", "labels": labels}
    if expected is InputError:
        with pytest.raises(InputError, match=r"line 1: .*`labels`"):
            load_splits("own", TaskSettings(**keys))
    else:
        assert load_splits("own", TaskSettings(**keys))["train"][0].target == expected


def test_a_row_says_nothing_of_another_tasks_labels(tasks, tiny_bert, tmp_path):
    two = {"topics": tasks["labels"], "kinds": tasks["labels"] | {"target": "{kind}"}}
    phases = [TRAIN | {"task": name, "steps": 2} for name in two]
    spanloom.run({"model": str(tiny_bert), "tasks": two, "train": phases}, out=tmp_path / "run")
    classifier = load_spanloom(tmp_path / "run/checkpoints/2")
    biases = zip(classifier.config.heads.classifier.labels, classifier.head("classifier").output.bias, strict=True)
    assert [label for label, bias in biases if bias != 0] == ["new", "old"]


def test_a_corpus_is_scored_with_the_heads_that_a_model_has(tasks, tiny_bert, bert_corpus, tmp_path):
    recipe = {"tasks": {"text": {"corpus": bert_corpus}}}
    scores = spanloom.evaluate(tiny_bert, recipe=recipe)["scores"]
    assert [score["metric"] for score in scores] == ["masked_lm_loss", "masked_lm_accuracy"]
    run(tiny_bert, tasks["pair"], tmp_path / "run", train={"steps": 1})
    with pytest.raises(InputError, match="needs a masked-LM head"):
        spanloom.evaluate(tmp_path / "run", recipe=recipe)
    model = spanloom.load(tmp_path / "run")
    assert model.probabilities(["the old\tfox"], raw=True) == model.probabilities([{"topics": "old", "text": "fox"}])


def test_init_writes_a_recipe_that_tags(tasks, tiny_bert, tmp_path):
    (tmp_path / "r.yaml").write_text(starter_recipe(tasks["tags"]["train"], tmp_path, None, TableFormat()))
    results = spanloom.run(tmp_path / "r.yaml", {"model": tiny_bert, "train.steps": 1}, out=tmp_path / "run")
    assert results["scores"][0]["metric"] == "entity_f1"
