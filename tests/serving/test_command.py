"""`spanloom serve` as a process, and its mistakes at the start."""

import signal
import socket
import sys

import httpx
import pytest
from huggingface_hub import InferenceClient
from typer.testing import CliRunner

import spanloom
from spanloom.cli.app import app
from spanloom.errors import InputError
from spanloom.serving.server import listen
from tests.launch.clusters import kubernetes_api, run_command
from tests.sample_runs import train_task, write_tasks
from tests.serving.servers import connect, receive, send, serving_command, wait_until
from tests.test_docs import code_blocks


def is_refused(url):
    try:
        connect(url).close()
    except ConnectionError:
        return True
    return False


@pytest.mark.slow
def test_sigterm_finishes_what_was_accepted_and_nothing_of_it_is_logged(model_of):
    options = {"max_new_tokens": 200, "min_new_tokens": 200}
    with serving_command(model_of("text")) as (process, url):
        assert url.startswith("http://127.0.0.1:")
        half_sent = connect(url)
        half_sent.sendall(b'POST /?private HTTP/1.1\r\nHost: a\r\nContent-Length: 21\r\n\r\n{"inputs": ')
        connections = [send(url, "private", temperature=1, seed=seed, **options) for seed in range(4)]
        assert receive(send(url, "private", private=1))[0] == 422
        wait_until(lambda: "te_request_count_total 6.0" in httpx.get(f"{url}/metrics", trust_env=False).text)
        process.send_signal(signal.SIGTERM)
        wait_until(lambda: is_refused(url))
        half_sent.sendall(b'"private"}')
        assert [receive(connection)[0] for connection in [*connections, half_sent]] == [200] * 5
        assert process.communicate(timeout=60) == ("", "Stopped.\n")
        assert process.returncode == 0


@pytest.mark.slow
def test_a_checkpoint_of_a_run_is_served_with_a_key_until_a_second_ctrl_c(tiny_bert, tmp_path, monkeypatch):
    run = tmp_path / "run"
    train = {"steps": 4, "batch_size": 8, "learning_rate": 1e-2}
    train_task(tiny_bert, write_tasks(tmp_path)["label"], run, train=train, checkpoints={"every": 2})
    monkeypatch.setenv("THE_KEY", "sesame\n")
    by_step = {step: spanloom.load(run, checkpoint=step).probabilities("an old fox") for step in (2, 4)}
    step = 2 if by_step[4] == spanloom.load(run).probabilities("an old fox") else 4  # not the selected one
    with serving_command(run, "--checkpoint", step, "--task", "task", "--api-key-env", "THE_KEY") as (process, url):
        stalled = connect(url)
        stalled.sendall(b"POST / HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer sesame\r\nContent-Length: 9\r\n\r\n")
        labels = InferenceClient(url, token="sesame").text_classification("an old fox")
        assert {label.label: label.score for label in labels} == pytest.approx(by_step[step], abs=1e-5)
        assert receive(send(url, "an old fox"))[0] == 401
        process.send_signal(signal.SIGINT)
        wait_until(lambda: is_refused(url))
        process.send_signal(signal.SIGINT)
        assert receive(stalled)[0] == 503
        assert "Traceback" not in process.communicate(timeout=60)[1]


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["--api-key-env", "NO_SUCH_VARIABLE"], "unset or empty"),
        (["--api-key-env", ""], "unset or empty"),
        (["--port", "65536"], "--port must be between"),
        (["--host", ""], "--host is empty"),
        (["--max-queue", "0"], "--max-queue must be at least 1"),
        (["--max-output-tokens", "99999"], "at most 16,384"),
        (["--precision", "fp8"], "--precision can be"),
        (["--task", "other"], "not trained on 'other'"),
    ],
)
def test_a_wrong_option_is_refused(arguments, problem, model_of):
    result = CliRunner().invoke(app, ["serve", str(model_of("text")), "--port", "0", *arguments])
    assert isinstance(result.exception, InputError) and problem in str(result.exception)


def test_a_port_that_is_taken_is_reported_before_the_model_is_looked_for():
    with listen("127.0.0.1", 0) as taken, pytest.raises(InputError, match="Address already in use"):
        spanloom.serve("no/model", port=taken.getsockname()[1])


def test_connections_send_without_delay():
    with listen("127.0.0.1", 0) as listener, socket.create_connection(listener.getsockname()):
        accepted, _ = listener.accept()
        with accepted:
            assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(InputError, match=r"pip install 'spanloom\[serve\]'"):
        spanloom.serve("no/model")


@pytest.mark.slow
def test_a_kubernetes_api_server_accepts_the_documented_manifest(tmp_path, monkeypatch):
    (manifest,) = code_blocks("serving", "yml")
    (tmp_path / "serve.yaml").write_text(manifest)
    with kubernetes_api(tmp_path, monkeypatch):
        options = ["--context=local", "--validate=strict", "--dry-run=server"]
        output = run_command("kubectl", "create", *options, "--filename", tmp_path / "serve.yaml")
    assert [line.split()[0] for line in output.splitlines()] == ["deployment.apps/triage", "service/triage"]
