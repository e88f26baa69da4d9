"""Tiny models for each kind of output, and servers for them on loopback."""

import json
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import httpx

from spanloom.models.huggingface import read_config
from spanloom.models.weights import fresh_model
from spanloom.runs.provenance import Provenance, TrainedTask
from spanloom.serving.limits import ServerLimits
from spanloom.serving.model import ServedModel
from spanloom.serving.runtime import run_server
from spanloom.serving.server import listen
from spanloom.sources.model_source import find_model
from spanloom.tasks.outputs.table import OUTPUT_TYPES
from spanloom.tasks.prompt import Prompt
from spanloom.tokenization.tokenizer import Tokenizer
from tests.helpers import CPU, save_model

KINDS = ["animal", "fruit", "tool"]
TAGS = ["O", "B-animal", "I-animal", "B-tool", "I-tool"]
UNCLEAN = " \xa0the e\u0301 😀\r\nis a very old fox here"


def write_model(folder, base, kind=None, labels=(), template=None, **prompt):
    """Write `base` with random weights and a head of this `kind`. With a template it is as if trained here."""
    folder.mkdir(parents=True, exist_ok=True)
    config = read_config(base)
    if config.heads.masked_lm and kind:
        output = OUTPUT_TYPES[kind]
        classifier = {"kind": output.head or kind, "labels": output.fixed_outputs or labels}
        config = config.changed(heads={"classifier": classifier})
    Tokenizer.load(base).save(folder)
    save_model(fresh_model(config, 0, CPU), folder)
    if template:
        prompt = Prompt(input=template, predicts=kind, **{"input_length": 32, "target_length": 8} | prompt)
        Provenance(step=1, tasks={"task": TrainedTask(prompt=prompt, labels=labels, fills_gaps=False)}).write(folder)
    return folder


@dataclass
class Served:
    url: str
    model: ServedModel
    http: httpx.Client

    def post(self, inputs, path="/", **parameters):
        return self.http.post(path, json={"inputs": inputs} | ({"parameters": parameters} if parameters else {}))

    def reply(self, inputs, path="/", **parameters):
        response = self.post(inputs, path, **parameters)
        assert response.status_code == 200, response.text
        return response.json()

    def metric(self, name):
        match = re.search(rf"(?m)^{re.escape(name)} (\S+)", self.http.get("/metrics").text)
        return float(match[1]) if match else 0


@contextmanager
def serving(folder, limits=ServerLimits(), api_key=None, wrap=None, **options):  # noqa: B008
    """Run a server in this process. `wrap` takes the model's `predict`, and returns the function to run instead."""
    model = ServedModel(str(folder), find_model(folder), limits, **options)
    model.warm_up()
    if wrap:
        model.predict = wrap(model.predict)
    stop = SimpleNamespace(is_set=False)
    with listen("127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=run_server, args=(model, listener, api_key, stop), daemon=True)
        thread.start()
        try:
            with httpx.Client(base_url=url, timeout=60, trust_env=False, verify=False) as http:
                yield Served(url, model, http)
        finally:
            stop.is_set = True
            thread.join(60)
    assert not thread.is_alive()


@contextmanager
def serving_command(*arguments):
    """Run `spanloom serve` on a free port, and yield the process and its URL."""
    command = [sys.executable, "-m", "spanloom", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while (line := process.stderr.readline()) and not line.startswith("Serving"):
                log += line
            assert line, log
            yield process, line.split()[-1]
        finally:
            process.kill()


def wait_until(condition):
    give_up_at = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < give_up_at
        time.sleep(0.005)


def connect(url):
    return socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), timeout=60)


def send(url, inputs, **parameters):
    """Send a request on a connection of its own, and return that without waiting for the response."""
    body = json.dumps({"inputs": inputs, "parameters": parameters}).encode()
    connection = connect(url)
    connection.sendall(
        b"POST / HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % len(body) + body
    )
    return connection


def receive(connection):
    """Return the status and the JSON of the response on a connection that the server closes."""
    with connection, connection.makefile("rb") as stream:
        head, _, body = stream.read().partition(b"\r\n\r\n")
    return int(head.split()[1]), json.loads(body)
