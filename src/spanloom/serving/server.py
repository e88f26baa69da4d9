"""`serve`: answer requests for a model's predictions over HTTP."""

import gc
import importlib.util
import ipaddress
import json
import logging
import os
import shlex
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from spanloom.errors import InputError
from spanloom.serving.limits import MAX_BODY_BYTES, MAX_INPUTS, MAX_QUEUE, ServerLimits
from spanloom.signals import StopRequest

if TYPE_CHECKING:
    from spanloom.sources.lookup import ModelName

log = logging.getLogger(__name__)


def serve(
    model: "ModelName",
    *,
    host: str = "127.0.0.1",
    port: int = 8080,
    precision: str | None = None,
    api_key_env: str | None = None,
    task: str | None = None,
    checkpoint: str | int | None = None,
    raw: bool = False,
    long_inputs: str | None = None,
    calibrated: bool = True,
    pipeline: str | None = None,
    max_body_bytes: int = MAX_BODY_BYTES,
    max_inputs: int = MAX_INPUTS,
    max_output_tokens: int | None = None,
    max_queue: int = MAX_QUEUE,
) -> None:
    """Serve a model until SIGTERM or Ctrl-C, finish the requests that were accepted, and return.

    Args:
        model: The folder of a run, a checkpoint, a model or a LoRA adapter; or a name on the Hugging Face hub.
        host: The address to listen on. By default only this machine can connect.
        port: The port to listen on. With 0 the system chooses one, which is logged.
        precision: The arithmetic of inference, as for `load`.
        api_key_env: The environment variable that holds a key, which clients must then send as a bearer token.
        task: The task whose input template and labels to use, for a model that was trained on several.
        checkpoint: Which of a run's checkpoints to take: "best" (the default), "last" or a step.
        raw: Pass each text to the model as it is, without the template.
        long_inputs: How an encoder reads long texts: "cut", "windows" or "head_and_tail". By default, as trained.
        calibrated: Apply the temperature that the model's run fitted to the labels' probabilities, if there is one.
        pipeline: What `POST /` does, such as "text-classification", for an encoder-decoder that can do several.
        max_body_bytes: The largest body of a request. A larger one gets status 413.
        max_inputs: The most inputs in one request. More get status 422.
        max_output_tokens: The longest output that a request may ask for. By default 512, or the model's own if longer.
        max_queue: The most requests that are open at once. Any more get status 429.
    """
    if not all(map(importlib.util.find_spec, ("fastapi", "prometheus_client", "uvicorn"))):
        raise InputError("Serving needs more packages: pip install 'spanloom[serve]'")
    limits = ServerLimits(max_body_bytes, max_inputs, max_queue, max_output_tokens)
    api_key = None if api_key_env is None else _read_key(api_key_env)
    with listen(host, port) as listener:
        # Importing torch and loading the model are slow, so a port that is taken is reported first.
        from spanloom.serving.inference_api import pipelines
        from spanloom.serving.model import ServedModel
        from spanloom.serving.runtime import run_server
        from spanloom.sources.model_source import find_model

        source = find_model(model, checkpoint)
        options: dict[str, Any] = {"task": task, "raw": raw, "long_inputs": long_inputs, "precision": precision}
        served = ServedModel(str(model), source, limits, calibrated=calibrated, pipeline=pipeline, **options)
        if pipeline is not None and pipeline not in pipelines(served):
            raise InputError(f"--pipeline: this model's pipelines are {', '.join(pipelines(served))}.")
        served.warm_up()
        if served.temperature:
            log.info("Probabilities are calibrated, with a temperature of %.2f.", served.temperature)
        address, port, *_ = listener.getsockname()
        if api_key is None and not ipaddress.ip_address(address).is_loopback:
            log.warning("Anyone who can reach this machine can use the model. To require a key, pass --api-key-env.")
        with StopRequest() as stop, _frequent_collections():
            url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
            if api_key is None:
                body = json.dumps({"inputs": dict.fromkeys(served.fields, "…")}, ensure_ascii=False)
                log.info("To try it: %s", shlex.join(["curl", url.removeprefix("http://"), "--json", body]))
            log.info("Serving %s at %s", model, url)
            run_server(served, listener, api_key, stop)
    log.info("Stopped.")


def listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise InputError("--port must be between 0 and 65535.")
    if not host:  # To a socket, that means every address.
        raise InputError("--host is empty. To listen on every address, pass 0.0.0.0.")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Can't listen on {host}, port {port}: {error.strerror}. See --host and --port.") from None
    # Connections inherit this. Without it a reply's body waits 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def _frequent_collections() -> Iterator[None]:
    """Each closed connection leaves a reference cycle. Collect those often, and skip what is already loaded."""
    thresholds = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(700)  # Python's own default, which the command raises to import torch faster
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()


def _read_key(variable: str) -> str:
    """The messages don't repeat the variable's name, which may be the key itself, given by mistake."""
    key = os.environ.get(variable, "").strip()
    if not key:
        raise InputError("--api-key-env takes the name of an environment variable, and that one is unset or empty.")
    if not (key.isascii() and key.isprintable()):
        raise InputError("The key in --api-key-env must be printable ASCII, since clients send it in a header.")
    return key
