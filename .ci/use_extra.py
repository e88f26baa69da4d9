"""For install-check: uses what one extra provides, with the model in ./run. Without an argument, lists the extras."""

import importlib.metadata
import json
import subprocess
import sys
import tempfile
import urllib.request
from functools import partial

import spanloom
from spanloom.launch.jobs import require_program
from spanloom.storage.stores import Bucket


def export(format):
    spanloom.export("run", format=format, out=tempfile.mkdtemp(dir="."), check_rows=2)


def serve():
    command = [sys.executable, "-m", "spanloom", "serve", "run", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            for line in server.stdout:
                sys.stdout.write(line)
                if urls := [word for word in line.split() if word.startswith("http://127.0.0.1:")]:
                    body = json.dumps({"inputs": {"subject": "Invoice", "body": "I paid twice."}}).encode()
                    request = urllib.request.Request(urls[0].rstrip(".,"), body, {"Content-Type": "application/json"})
                    assert json.load(urllib.request.urlopen(request, timeout=60))
                    return
        finally:
            server.terminate()
    sys.exit("The server did not start.")


def wandb():
    overrides = ["train.steps=1", "evaluate.limit=2", "evaluate.test_limit=2", "log.wandb.project=check"]
    spanloom.run("demo", overrides, out=tempfile.mkdtemp(dir="."))


def cloud():
    require_program("sky")
    subprocess.run(["sky", "--version"], check=True)


# Opening a bucket imports its client, and sends no request.
USES = {
    "cloud": cloud,
    "ctranslate2": partial(export, "ctranslate2"),
    "gcs": partial(Bucket, "gs://bucket"),
    "http": partial(Bucket, "http://127.0.0.1/folder"),
    "onnx": partial(export, "onnx"),
    "s3": partial(Bucket, "s3://bucket"),
    "serve": serve,
    "wandb": wandb,
}

if len(sys.argv) > 1:
    USES[sys.argv[1]]()
else:
    extras = set(importlib.metadata.metadata("spanloom").get_all("Provides-Extra")) - {"dev"}
    sys.stdout.write(" ".join(sorted(extras)))
