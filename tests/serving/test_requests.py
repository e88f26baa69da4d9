"""Batching, limits, the key, and clients that fail or leave."""

import threading

import pytest

import spanloom
from spanloom.serving import app
from spanloom.serving.limits import ServerLimits
from tests.helpers import sentences
from tests.serving.servers import connect, receive, send, serving, wait_until

TEXTS = [text for text, _ in sentences(12)]


class Gate:
    """Holds the model before each batch until it is opened, and records the batches that then ran to their end."""

    def __init__(self):
        self.is_reached = threading.Event()
        self.is_open = threading.Event()
        self.finished = []

    def __call__(self, predict):
        def held(rows, request, check_wanted):
            self.is_reached.set()
            assert self.is_open.wait(60)
            results = predict(rows, request, check_wanted)
            self.finished.append([row["text"] for row in rows])
            return results

        return held

    def occupy(self, server):
        """Keep the model busy with one request, and return its connection."""
        connection = send(server.url, "first")
        assert self.is_reached.wait(60)
        return connection


def queue(server, inputs, **parameters):
    """Send a request, and return its connection once it is in the queue."""
    waiting = server.metric("te_queue_size")
    connection = send(server.url, inputs, **parameters)
    wait_for_metric(server, "te_queue_size", waiting + 1)
    return connection


def wait_for_metric(server, name, value):
    wait_until(lambda: server.metric(name) == value)


def test_waiting_requests_share_a_batch_and_each_gets_its_own_answer(model_of):
    gate = Gate()
    with serving(model_of("label"), wrap=gate) as server:
        first = gate.occupy(server)
        connections = [queue(server, TEXTS[:3], top_k=3), *(queue(server, text) for text in TEXTS[3:])]
        gate.is_open.set()
        receive(first)
        replies = [labels for connection in connections for labels in receive(connection)[1]]
        assert (server.metric("te_request_success_total"), server.metric("te_batch_next_size_sum")) == (11, 13)
    assert gate.finished == [["first"], TEXTS]
    for labels, expected in zip(replies, spanloom.load(model_of("label")).probabilities(TEXTS), strict=True):
        assert {item["label"]: item["score"] for item in labels} == pytest.approx(expected, abs=1e-5)


def test_requests_with_other_options_get_other_batches_and_samples_ignore_their_neighbours(model_of):
    gate = Gate()
    options = [{"temperature": 3, "seed": 1}, {"temperature": 3, "seed": 2}, {}] * 2
    with serving(model_of("text"), wrap=gate) as server:
        first = gate.occupy(server)
        connections = [queue(server, text, **given) for text, given in zip(TEXTS, options, strict=False)]
        gate.is_open.set()
        receive(first)
        outputs = [receive(connection)[1][0]["generated_text"] for connection in connections]
    assert gate.finished == [["first"], TEXTS[0:6:3], TEXTS[1:6:3], TEXTS[2:6:3]]
    model = spanloom.load(model_of("text"))
    assert outputs == [model.predict(text, **given) for text, given in zip(TEXTS, options, strict=False)]


def test_a_long_request_has_a_batch_to_itself(model_of):
    gate = Gate()
    texts = ["a", "fox " * 20_000 + "here", "saw"]
    with serving(model_of("label"), wrap=gate) as server:
        connections = [gate.occupy(server), *(queue(server, text) for text in texts)]
        gate.is_open.set()
        assert [receive(connection)[0] for connection in connections] == [200] * 4
    assert gate.finished[1:] == [[text] for text in texts]


def test_a_request_that_breaks_the_model_fails_alone_and_its_text_is_not_logged(model_of, log_text):
    secret = "a private matter"
    gate = Gate()

    def breaking(predict):
        def run(rows, request, check_wanted):
            if {"text": secret} in rows:
                raise RuntimeError(f"can't read {secret}")
            return predict(rows, request, check_wanted)

        return gate(run)

    with serving(model_of("label"), wrap=breaking) as server:
        connections = [gate.occupy(server), *(queue(server, text) for text in [*TEXTS[:3], secret, TEXTS[3]])]
        gate.is_open.set()
        responses = list(map(receive, connections))
        assert server.post(TEXTS[0]).status_code == 200
    assert [status for status, _ in responses] == [200, 200, 200, 200, 500, 200]
    assert responses[4][1]["error_type"] == "backend"
    assert "RuntimeError" in log_text() and "private" not in log_text()


def test_a_client_that_hangs_up_frees_its_place_and_its_work(model_of):
    gate = Gate()
    with serving(model_of("text"), ServerLimits(max_queue=3), wrap=gate) as server:
        running = gate.occupy(server)
        waiting = queue(server, "leaves")
        staying = queue(server, "stays")
        refused = server.post("late")
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert refused.json()["error_type"] == "overloaded"
        assert server.http.get("/health").status_code == 200
        running.close()
        waiting.close()
        wait_for_metric(server, 'te_request_failure_total{err="hung_up"}', 2)
        late = queue(server, "late")
        gate.is_open.set()
        assert (receive(staying)[0], receive(late)[0]) == (200, 200)
    assert gate.finished == [["stays", "late"]]


def test_a_search_stops_at_the_next_token_once_its_client_has_left(model_of):
    checks = []
    is_decoding = threading.Event()
    has_left = threading.Event()

    def pausing(predict):
        def run(rows, request, check_wanted):
            def pause_and_check():
                checks.append(rows[0]["text"])
                if len(checks) == 3:
                    is_decoding.set()
                    assert has_left.wait(60)
                check_wanted()

            return predict(rows, request, pause_and_check)

        return run

    with serving(model_of("text"), wrap=pausing) as server:
        with send(server.url, "leaves", max_new_tokens=500, min_new_tokens=500):
            assert is_decoding.wait(60)
        wait_for_metric(server, 'te_request_failure_total{err="hung_up"}', 1)
        has_left.set()
        assert server.reply("stays")[0]["generated_text"] == spanloom.load(model_of("text")).predict("stays")
    assert checks.count("leaves") == 3


def test_a_large_body_is_refused_without_waiting_for_it(model_of):
    head = b"POST / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n"
    with serving(model_of("label"), ServerLimits(max_body_bytes=100, max_inputs=2)) as server:
        for rest in (b"Content-Length: 101\r\n\r\n", b"Transfer-Encoding: chunked\r\n\r\n65\r\n" + b"a" * 101):
            connection = connect(server.url)
            connection.sendall(head + rest)
            status, reply = receive(connection)
            assert (status, reply["error"]) == (413, "The body is larger than the limit of 100 bytes.")
        assert server.post("a" * 3_000_000).status_code == 413
        assert server.http.post("/", content=b'{"inputs": "a"}'.ljust(100)).status_code == 200
        assert (server.post(["a", "b"]).status_code, server.post(["a", "b", "c"]).status_code) == (200, 422)


def test_a_body_that_never_arrives_gives_up_its_place(model_of, monkeypatch):
    with serving(model_of("label"), ServerLimits(max_queue=1)) as server:
        with monkeypatch.context() as patch:
            patch.setattr(app, "BODY_SECONDS", 0.05)
            connection = connect(server.url)
            connection.sendall(b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{")
            assert receive(connection)[0] == 408
        assert server.post("a").status_code == 200


@pytest.mark.parametrize(
    ("name", "body", "problem"),
    [
        ("label", b"", "not JSON"),
        ("label", b'{"inputs": "\xff"}', "not JSON"),
        ("label", b'{"inputs": "\\ud800"}', "not JSON"),
        ("label", b"[" * 100_000, "not JSON"),
        ("label", b'"a"', "must be an object"),
        ("label", b'{"text": "a"}', "must be an object"),
        ("label", b'{"inputs": "a", "top_k": 1}', "'top_k'. Options go under"),
        ("label", b'{"inputs": " "}', "has no text"),
        ("label", b'{"inputs": []}', "has no text"),
        ("label", b'{"inputs": null}', "Input 1 must be a text, or an object"),
        ("label", b'{"inputs": ["a", 3]}', "Input 2 must be"),
        ("label", b'{"inputs": [["a", "b"]]}', "Input 1 must be"),
        ("label", b'{"inputs": {"body": "a"}}', '{"text": '),
        ("label", b'{"inputs": {"text": {"a": 1}}}', "text must be a text"),
        ("label", b'{"inputs": "a", "parameters": [1]}', "must be an object"),
        ("label", b'{"inputs": "a", "parameters": {"top_k": 0}}', "parameters.top_k: "),
        ("label", b'{"inputs": "a", "parameters": {"topk": 1}}', "Did you mean 'top_k'?"),
        ("span", b'{"inputs": "a"}', "an object like"),
        ("text", b'{"inputs": "a", "parameters": {"temperature": NaN}}', "not JSON"),
        ("text", b'{"inputs": "a", "parameters": {"temperature": 1e999}}', "temperature"),
        ("text", b'{"inputs": "a", "parameters": {"num_beams": 65}}', "num_beams must be between 1 and 64"),
        ("text", b'{"inputs": "a", "parameters": {"num_return_sequences": 2}}', "at least as many num_beams"),
        ("text", b'{"inputs": "a", "parameters": {"stop": [""]}}', "parameters.stop"),
        ("text", b'{"inputs": "a", "parameters": {"generate_parameters": 1}}', "generate_parameters"),
        ("text", b'{"inputs": "a", "parameters": {"typical_p": 0.5}}', "typical_p: unknown key"),
    ],
)
def test_a_bad_request_is_told_why(name, body, problem, server_of):
    response = server_of(name).http.post("/", content=body)
    assert (response.status_code, response.json()["error_type"]) == (422, "validation")
    assert problem in response.json()["error"]


@pytest.mark.parametrize("name", ["label", "tags", "entities", "released span", "text"])
def test_odd_texts_are_answered(name, server_of):
    server = server_of(name)
    texts = ["\x00", "\u200b", "</s>", "[SEP]", "{text}", "\U0010ffff\u0301", "a" * 20_000, ""]
    rows = [dict.fromkeys(server.model.fields, text) for text in texts]
    options = {"tags": {"aggregation_strategy": "none"}, "released span": {"top_k": 2}}.get(name, {})
    assert len(server.reply(rows)) == len(server.reply(rows, **options)) == len(texts)


def test_the_key_guards_everything_but_the_page_and_the_health_check(model_of):
    with serving(model_of("label"), api_key="sesame") as server:

        def statuses(**headers):
            posts = [server.http.post(path, json={"inputs": "a"}, headers=headers) for path in ("/", "/predict")]
            gets = [server.http.get(path, headers=headers) for path in ("/info", "/metrics", "/health", "/")]
            return [response.status_code for response in posts + gets]

        for wrong in ("", "sesame", "Bearer", "Bearer sesam", "Basic sesame", "Bearer sésame".encode()):
            assert statuses(Authorization=wrong) == statuses() == [401, 401, 401, 401, 200, 200]
        assert statuses(Authorization="Bearer sesame") == [200] * 6
        assert server.post("a", "/pipeline/text-classification").headers["WWW-Authenticate"] == "Bearer"
        assert server.http.get("/docs").status_code == 404
