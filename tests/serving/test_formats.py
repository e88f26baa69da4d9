"""Existing clients get the answers of `predict`, for every kind of output and every family."""

import pytest
import torch
import transformers
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

import spanloom
from spanloom.runs.provenance import Provenance
from spanloom.serving.limits import ServerLimits
from spanloom.tokenization.tokenizer import Tokenizer
from tests.encoder_decoders import FAMILIES, write_family
from tests.helpers import TINY_ENCODERS, write_tiny_bert
from tests.serving.servers import KINDS, TAGS, UNCLEAN, serving, write_model

TEXT = "the old fox is here"
LONG = "the old fox is a very big horse here " * 12


def client_of(server, path=""):
    return InferenceClient(server.url + path, token="unused")


def scores(labels):
    assert [item["score"] for item in labels] == sorted((item["score"] for item in labels), reverse=True)
    return {item["label"]: item["score"] for item in labels}


def near(expected):
    return pytest.approx(expected, abs=1e-5)


def reference_logits(folder, *texts, model_class=transformers.AutoModelForSequenceClassification):
    encoded = transformers.AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt")
    with torch.no_grad():
        return encoded, model_class.from_pretrained(folder)(**encoded)


@pytest.mark.parametrize("name", ["label", "released", "labels", "declared label"])
def test_classification(name, server_of, model_of):
    server = server_of(name)
    expected = spanloom.load(model_of(name)).probabilities([TEXT, UNCLEAN])
    assert scores(client_of(server).text_classification(TEXT)) == near(expected[0])
    (best,) = client_of(server).text_classification(UNCLEAN, top_k=1)
    assert best.label == max(expected[1], key=expected[1].get)
    first, empty, last = server.reply([TEXT, " ", {server.model.fields[0]: UNCLEAN, "other": [[]]}])
    assert (scores(first), empty, scores(last)) == (near(expected[0]), [], near(expected[1]))
    plain = server.http.post("/", content=UNCLEAN, headers={"Content-Type": "text/plain"})
    assert scores(plain.json()[0]) == near(expected[1])


def test_a_number_is_the_score_of_its_one_label(server_of, model_of):
    expected = float(spanloom.load(model_of("number")).predict(TEXT))
    assert scores(client_of(server_of("number")).text_classification(TEXT)) == near({"number": expected})
    assert scores(server_of("number").reply(TEXT, "/predict")) == near({"number": expected})


def test_pairs_and_logits_equal_those_of_transformers(server_of, model_of):
    server = server_of("released")
    logits = reference_logits(model_of("released"), "a pear", TEXT)[1].logits[0]
    for function, values in {"none": logits, "sigmoid": logits.sigmoid(), "softmax": logits.softmax(0)}.items():
        (labels,) = server.reply({"text": "a\tpear", "text_pair": TEXT}, function_to_apply=function)
        assert scores(labels) == near(dict(zip(KINDS, values.tolist(), strict=True)))
    response = server.http.post("/predict", json={"inputs": ["a pear", TEXT], "raw_scores": True})
    assert scores(response.json()) == near(dict(zip(KINDS, logits.tolist(), strict=True)))


def test_the_requests_of_text_embeddings_inference(server_of, model_of):
    server = server_of("released")
    alone, pair = spanloom.load(model_of("released")).probabilities([TEXT, f"{TEXT}\ta saw"])
    assert scores(server.reply(TEXT, "/predict")) == scores(server.reply([TEXT], "/predict")) == near(alone)
    assert scores(server.reply([TEXT, "a saw"], "/predict")) == near(pair)
    assert list(map(scores, server.reply([[TEXT], [TEXT, "a saw"]], "/predict"))) == [near(alone), near(pair)]

    body = {"inputs": LONG, "truncation_direction": "Right", "raw_scores": False}
    cut = server.http.post("/predict", json=body | {"truncate": True})
    assert (cut.status_code, cut.headers["X-Truncated-Inputs"]) == (200, "1")
    for refused, status, kind in [
        (body | {"truncate": False}, 422, "Validation"),
        (body | {"truncation_direction": "Left"}, 422, "Validation"),
        ({"inputs": ["a", "b", "c"]}, 422, "Validation"),
        ({"inputs": [["a"]] * 33}, 422, "Validation"),
        ({"inputs": []}, 400, "Empty"),
    ]:
        response = server.http.post("/predict", json=refused)
        assert (response.status_code, response.json()["error_type"]) == (status, kind)
    assert "POST /." in server_of("text").post(TEXT, "/predict").json()["error"]

    info = server.http.get("/info").json()
    assert info["model_type"]["classifier"]["id2label"] == {"0": "animal", "1": "fruit", "2": "tool"}
    assert (info["model_dtype"], info["max_client_batch_size"], info["version"]) == (
        "float32",
        32,
        spanloom.__version__,
    )
    health = server.http.get("/health")
    assert (health.status_code, health.content) == (200, b"")


def test_a_template_with_several_fields(server_of, model_of):
    server = server_of("pair")
    row = {"body": TEXT, "subject": 12}
    expected = near(spanloom.load(model_of("pair")).probabilities(row))
    assert scores(server.reply(row)[0]) == expected
    assert scores(server.reply(["12", TEXT], "/predict")) == expected
    assert scores(server.reply([row], "/predict")[0]) == expected
    assert server.post(TEXT).json()["error"] == 'Input 1 must be an object like {"subject": "…", "body": "…"}.'
    with serving(model_of("pair"), raw=True, long_inputs="windows") as raw:
        windows = spanloom.load(model_of("pair"), long_inputs="windows")
        assert scores(raw.reply(LONG)[0]) == near(windows.probabilities(LONG, raw=True))


def test_the_normalizer_of_the_model_is_applied(tiny_bert, tmp_path):
    folder = write_model(tmp_path, tiny_bert, "label", KINDS, "{text}")
    stretched = "the old f\u0640\u0640ox"  # with the tatweel that Arabic normalizers remove
    with serving(folder) as server:
        assert scores(server.reply(stretched)[0]) != near(scores(server.reply("the old fox")[0]))
    Tokenizer.load(folder).with_rules(["tatweel"]).save(folder)
    with serving(folder) as server:
        assert server.reply(stretched) == server.reply("the old fox")


@pytest.mark.parametrize("name", ["tags", "released tags", "entities"])
def test_entities(name, server_of, model_of):
    client = client_of(server_of(name))
    for text in (UNCLEAN, LONG):
        expected = spanloom.load(model_of(name)).predict(text, entities=True)
        found = client.token_classification(text, aggregation_strategy="simple")
        assert expected and found == client.token_classification(text)
        assert [[e.entity_group, e.word, e.start, e.end, e.score] for e in found] == [[*e.values()] for e in expected]
    assert {e.entity_group for e in client.token_classification(LONG, ignore_labels=["tool"])} == {"animal"}
    assert client.token_classification(LONG, stride=0) != found


def test_a_tag_for_each_word(server_of, model_of):
    for name, options in [("tags", {"aggregation_strategy": "none", "ignore_labels": []}), ("parts of speech", {})]:
        text = f"  the fox, {LONG}"
        words = client_of(server_of(name)).token_classification(text, **options)
        assert [word.entity for word in words] == spanloom.load(model_of(name)).predict(text).split()
        assert [text[word.start : word.end] for word in words] == [word.word for word in words] == text.split()

    folder = model_of("released tags")
    encoded, output = reference_logits(folder, "the fox.", model_class=transformers.AutoModelForTokenClassification)
    best = output.logits[0, [encoded.word_to_tokens(word).start for word in range(3)]].softmax(1).max(1)
    words = server_of("released tags").reply("the fox.", aggregation_strategy="none", ignore_labels=[])
    assert [word["entity"] for word in words] == [TAGS[index] for index in best.indices]
    assert [word["score"] for word in words] == near(best.values.tolist())


@pytest.mark.parametrize("context", [UNCLEAN, LONG], ids=["unclean", "long"])
def test_question_answering(context, server_of, model_of):
    client = client_of(server_of("span"))
    expected = spanloom.load(model_of("span")).predict({"query": "a fox", "passage": context})
    assert expected["answer"] and dict(client.question_answering("a fox", context)) == expected
    answers = client.question_answering("a fox", context, top_k=3)
    assert dict(answers[0]) == expected and len({(answer.start, answer.end) for answer in answers}) == 3
    assert all(context[answer.start : answer.end] == answer.answer for answer in answers)

    client = client_of(server_of("abstains"))
    assert client.question_answering("a fox", context).answer == ""
    assert [answer.answer for answer in client.question_answering("a fox", context, top_k=2)] == [""]
    assert dict(client.question_answering("a fox", context, handle_impossible_answer=False)) == expected


def test_ranked_answers_equal_a_search_over_the_logits_of_transformers(server_of, model_of):
    folder = model_of("released span")
    encoded, output = reference_logits(folder, "a", TEXT, model_class=transformers.AutoModelForQuestionAnswering)
    tokens = encoded.token_type_ids[0].nonzero()[:-1, 0].tolist()
    spans = [(first, last) for first in tokens for last in tokens if 0 <= last - first < 2]
    spans.sort(key=lambda span: -(output.start_logits[0, span[0]] + output.end_logits[0, span[1]]))
    expected = [(encoded.token_to_chars(first).start, encoded.token_to_chars(last).end) for first, last in spans[:5]]
    client = client_of(server_of("released span"))
    answers = client.question_answering("a", TEXT, top_k=5, max_answer_len=2, handle_impossible_answer=False)
    assert [(answer.start, answer.end) for answer in answers] == expected
    in_small_windows = client.question_answering(
        "a", LONG, max_seq_len=16, doc_stride=2, handle_impossible_answer=False
    )
    assert in_small_windows != client.question_answering("a", LONG, handle_impossible_answer=False)


def test_masks(server_of, model_of):
    server = server_of("masks")
    model = spanloom.load(model_of("masks"))
    candidates = client_of(server).fill_mask("the [MASK] is here")
    assert {c.token_str: c.score for c in candidates} == near(model.probabilities("the [MASK] is here"))
    assert candidates[0].sequence == f"the {model.predict('the [MASK] is here').strip('#')} is here"
    _, output = reference_logits(model_of("masks"), "[MASK] is", model_class=transformers.AutoModelForMaskedLM)
    for candidate in server.reply("[MASK] is"):
        assert output.logits[0, 1].softmax(0)[candidate["token"]].item() == near(candidate["score"])
    (first,), (second,) = server.reply("[MASK] a [MASK]", top_k=1)
    assert f"{first['token_str']} {second['token_str']}" == model.predict("[MASK] a [MASK]")
    assert second["sequence"] == f"[MASK] a {second['token_str'].strip('#')}"
    for text, problem in [(TEXT, "input 1 has none"), (LONG + "[MASK]", "have no [MASK]"), ("[MASK]" * 33, "over 32")]:
        response = server.post(text)
        assert response.status_code == 422 and problem in response.json()["error"]


def test_generation(server_of, model_of):
    server = server_of("text")
    client = client_of(server)
    model = spanloom.load(model_of("text"))
    expected = model.predict(TEXT)
    assert expected and client.text_generation(TEXT) == expected
    assert client.text_generation(TEXT, max_new_tokens=3) == model.predict(TEXT, max_tokens=3) != expected
    assert client.text_generation(TEXT, return_full_text=True) == f"say: {TEXT}{expected}"
    assert client.text_generation(TEXT, details=True, watermark=False).details.finish_reason == "length"
    stopped = client.text_generation(TEXT, details=True, stop=["never", expected[0]])
    assert (stopped.generated_text, stopped.details.finish_reason) == (expected[0], "stop_sequence")
    assert server.post(TEXT, truncate=8).headers["X-Truncated-Inputs"] == "1"
    assert [output["generated_text"] for output in server.reply([TEXT, "", LONG])] == model.predict([TEXT, "", LONG])
    assert client_of(server, "/pipeline/translation").translation(TEXT).translation_text == expected
    summary = client_of(server, "/pipeline/summarization").summarization(TEXT, generate_parameters={"num_beams": 3})
    assert summary.summary_text == model.predict(TEXT, beams=3)
    assert server.post(TEXT, "/pipeline/fill-mask").status_code == 404
    with pytest.raises(ValidationError, match="top_p must be above 0"):
        client.text_generation(TEXT, top_p=2)
    with pytest.raises(ValidationError, match="max_new_tokens can be at most 512"):
        client.text_generation(TEXT, max_new_tokens=513)
    with pytest.raises(ValidationError, match="does not stream"):
        client.text_generation(TEXT, stream=True)


@pytest.mark.parametrize(
    ("parameters", "options"),
    [
        ({"do_sample": True, "seed": 3}, {"temperature": 1, "seed": 3}),
        (
            {"temperature": 2, "top_p": 0.9, "top_k": 20, "seed": 1},
            {"temperature": 2, "top_p": 0.9, "top_k": 20, "seed": 1},
        ),
        ({"do_sample": False, "temperature": 5, "repetition_penalty": 9}, {"repetition_penalty": 9}),
        ({"no_repeat_ngram_size": 1, "min_new_tokens": 4}, {"no_repeat_ngram": 1, "min_tokens": 4}),
        (
            {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 2},
            {"beams": 3, "n_best": 2, "length_penalty": 2},
        ),
    ],
)
def test_generation_options_go_by_either_name(parameters, options, server_of, model_of):
    model = spanloom.load(model_of("text"))
    expected = model.predict(TEXT, **options)
    assert expected != model.predict(TEXT)
    for given in (parameters, options):
        outputs = [output["generated_text"] for output in server_of("text").reply(TEXT, **given)]
        assert outputs == (expected if "n_best" in options else [expected])


def test_the_limit_on_outputs_also_shortens_the_default(model_of):
    with serving(model_of("text"), ServerLimits(max_output_tokens=2)) as server:
        assert server.reply(TEXT)[0]["generated_text"] == spanloom.load(model_of("text")).predict(TEXT, max_tokens=2)
        assert server.post(TEXT, max_tokens=3).status_code == 422


def test_an_encoder_decoder_with_labels_both_writes_and_classifies(server_of, model_of):
    server = server_of("written label")
    model = spanloom.load(model_of("written label"))
    expected = near(model.probabilities(TEXT))
    assert client_of(server).text_generation(TEXT) == model.predict(TEXT)
    assert client_of(server_of("declared label")).text_generation(TEXT, max_new_tokens=8) == model.predict(TEXT)
    assert scores(client_of(server).text_classification(TEXT, top_k=3)) == expected
    assert scores(client_of(server, "/pipeline/text-classification").text_classification(TEXT)) == expected
    assert scores(server.reply(TEXT, "/predict")) == expected
    assert server.post(TEXT, function_to_apply="none").status_code == 422


def test_an_encoder_decoder_writes_an_answer(server_of, model_of):
    client = client_of(server_of("written span"))
    model = spanloom.load(model_of("written span"))
    answer = client.question_answering("a fox", TEXT)
    assert (answer.answer, answer.end) == (model.predict({"question": "a fox", "context": TEXT}), 0)
    context = f"{LONG}{model.predict({'question': 'a', 'context': LONG})}"  # The model does not read that far.
    found = client.question_answering("a", context)
    assert found.answer and context[found.start : found.end] == found.answer
    best = model.predict({"question": "a", "context": TEXT}, beams=2, n_best=2)
    assert [answer.answer for answer in client.question_answering("a", TEXT, top_k=2)] == best


@pytest.mark.parametrize("family", TINY_ENCODERS)
def test_every_encoder_family(family, tmp_path):
    folder = write_model(tmp_path / "model", write_tiny_bert(tmp_path / "base", family), "label", KINDS, "{text}")
    with serving(folder) as server:
        assert scores(server.reply(TEXT)[0]) == near(spanloom.load(folder).probabilities(TEXT))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_encoder_decoder_family(family, tmp_path):
    folder = write_family(tmp_path, family)
    with serving(folder, ServerLimits(max_output_tokens=6)) as server:
        assert server.reply(TEXT) == [{"generated_text": spanloom.load(folder).predict(TEXT, max_tokens=6)}]


def test_precision(model_of):
    with serving(model_of("label"), precision="bf16") as server:
        served = scores(server.reply(TEXT)[0])
        assert server.http.get("/info").json()["model_dtype"] == "bfloat16"
    assert served == near(spanloom.load(model_of("label"), precision="bf16").probabilities(TEXT))
    assert served != near(spanloom.load(model_of("label")).probabilities(TEXT))


def test_a_reply_says_which_labels_pass_their_thresholds(tiny_bert, tmp_path):
    thresholds = {"animal": 0, "fruit": 1, "tool": 0}
    with serving(write_model(tmp_path, tiny_bert, "labels", KINDS, "{text}", label_thresholds=thresholds)) as server:
        assert {item["label"] for item in server.reply(TEXT)[0] if item["predicted"]} == {"animal", "tool"}


def test_a_chosen_pipeline_lets_the_client_classify_with_an_encoder_decoder(model_of):
    expected = spanloom.load(model_of("written label")).probabilities(TEXT)
    with serving(model_of("written label"), pipeline="text-classification") as server:
        assert scores(client_of(server).text_classification(TEXT)) == near(expected)


def test_a_written_answer_has_offsets_into_the_context_as_it_was_sent(tiny_model, tmp_path):
    def answer_fox(predict):
        return lambda *arguments: [result._replace(output="fox") for result in predict(*arguments)]

    with serving(write_model(tmp_path, tiny_model, template="{context} {question}"), wrap=answer_fox) as server:
        answer = client_of(server).question_answering("who", UNCLEAN, handle_impossible_answer=True)
    assert UNCLEAN[answer.start : answer.end] == "fox"


def test_booleans_and_plain_text_reach_the_model_as_they_were_written(server_of):
    server = server_of("label")
    assert server.model.rows([{"text": True}]) == [{"text": "true"}]
    response = server.http.post("/", content="{name} is a fox", headers={"content-type": "text/plain"})
    assert response.json() == server.reply("{name} is a fox")


def test_probabilities_are_calibrated_if_the_model_has_a_temperature(tiny_bert, tmp_path):
    folder = write_model(tmp_path, tiny_bert, "label", KINDS, "{text}")
    Provenance.read(folder).model_copy(update={"temperature": 0.25}).write(folder)
    plain, calibrated = (spanloom.load(folder).probabilities(TEXT, calibrated=flag) for flag in (False, True))
    assert plain != near(calibrated)
    with serving(folder) as server:
        assert scores(server.reply(TEXT, "/predict")) == near(calibrated)
        assert scores(server.reply(TEXT, function_to_apply="softmax")[0]) == near(calibrated)
    with serving(folder, calibrated=False) as server:
        assert scores(server.reply(TEXT, "/predict")) == near(plain)
