"""Times `spanloom serve` against `predict` and against `transformers` behind the same server, and watches its memory.

    SPANLOOM_DATA=DIR python -m benchmarks.serving [distilbert] [minilm] [t5] [memory]

The clients are in this process, and share the machine with the servers. Each sends one input, waits for the answer,
and sends the next. The contenders take turns on the same rows, and a ratio is the median over the passes.
"""

import argparse
import json
import re
import selectors
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import spanloom
from benchmarks.processes import SPANLOOM, memory_kib
from benchmarks.tables import format_median, print_header, print_row
from spanloom.kernels.library import cpu_info
from spanloom.tasks.benchmarks.fetching import data_folder

CLIENTS = 32
SINGLE_REQUESTS = 200
MAX_TOKENS = 128
MEMORY_REQUESTS = 100_000
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class Workload(NamedTuple):
    model: str
    rows: int
    generates: bool = False


WORKLOADS = {
    "distilbert": Workload("distilbert/distilbert-base-uncased-finetuned-sst-2-english", 640),
    "minilm": Workload(MINILM, 872),  # with a fresh classifier
    "t5": Workload("google-t5/t5-small", 256, generates=True),
}


class Response(NamedTuple):
    status: int
    body: bytes
    seconds: float  # as the client saw it
    model_seconds: float  # of its batch, as the server reports it


def load_texts(generates: bool) -> list[str]:
    if generates:
        lines = (data_folder() / "wmt/newstest2013.en").read_text(encoding="utf-8").splitlines()
        return [
            f"translate English to German: {lines[row]}" for row in np.random.default_rng(0).permutation(len(lines))
        ]
    lines = (data_folder() / "glue/SST-2/dev.tsv").read_text(encoding="utf-8").splitlines()
    return [line.partition("\t")[0].strip() for line in lines[1:]]


def write_classifier(folder: Path, **sizes: int) -> str:
    """Write MiniLM with a random classifier; with `sizes`, a random model of those sizes with its tokenizer."""
    import transformers

    model_class = transformers.AutoModelForSequenceClassification
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    config = transformers.AutoConfig.from_pretrained(MINILM, **sizes)
    (model_class.from_config(config) if sizes else model_class.from_pretrained(MINILM)).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MINILM).save_pretrained(folder)
    return str(folder)


@contextmanager
def start_server(*command: str) -> Iterator[tuple[int, int]]:
    """Yield the server's process id and port, once it is ready."""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            for line in process.stderr:
                if line.startswith("Serving"):
                    break
                print(line, end="", file=sys.stderr)
            else:
                sys.exit("A server failed to start.")
            yield process.pid, int(line.rpartition(":")[2])
        finally:
            process.terminate()


def encode_request(text: str, **parameters: object) -> bytes:
    body = json.dumps({"inputs": text, "parameters": parameters}).encode()
    head = (
        f"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


def send_all(port: int, requests: Sequence[bytes], clients: int) -> tuple[list[Response], float]:
    """Return the responses in the requests' order, and the seconds in all. Bare sockets keep the clients' cost low."""
    responses: dict[int, Response] = {}
    unsent = enumerate(requests)
    with ExitStack() as stack, selectors.DefaultSelector() as selector:

        def send_next(connection: socket.socket) -> None:
            if item := next(unsent, None):
                selector.register(connection, selectors.EVENT_READ, (item[0], time.perf_counter(), bytearray()))
                connection.sendall(item[1])

        connections = [stack.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in range(clients)]
        start = time.perf_counter()
        for connection in connections:
            send_next(connection)
        while len(responses) < len(requests):
            for key, _ in selector.select():
                connection: Any = key.fileobj
                index, sent_at, received = key.data
                received += connection.recv(65536) or sys.exit("The server closed a connection.")
                head, _, body = received.partition(b"\r\n\r\n")
                if body and len(body) == int(re.findall(rb"content-length: (\d+)", head)[0]):
                    model_ms = sum(map(float, re.findall(rb"model;dur=([\d.]+)", head)))
                    seconds = time.perf_counter() - sent_at
                    responses[index] = Response(int(head[9:12]), bytes(body), seconds, model_ms / 1000)
                    selector.unregister(connection)
                    send_next(connection)
        return [responses[index] for index in range(len(requests))], time.perf_counter() - start


def outputs_of(responses: Iterable[Response]) -> list[str]:
    replies = [json.loads(response.body)[0] for response in responses]
    return [reply[0]["label"] if isinstance(reply, list) else reply["generated_text"] for reply in replies]


def format_percentiles(seconds: Iterable[float], spec: str = ".0f") -> str:
    return ", ".join(format(1000 * value, spec) for value in np.percentile(list(seconds), [50, 99]))


def compare(name: str, rows: int | None, passes: int, with_peer: bool, folder: Path) -> tuple[list[str], list[str]]:
    """Return the workload's row of each table."""
    workload = WORKLOADS[name]
    model = write_classifier(folder / name) if workload.model == MINILM else workload.model
    texts = load_texts(workload.generates)[: rows or workload.rows]
    options: dict[str, Any] = {"max_tokens": MAX_TOKENS} if workload.generates else {}
    requests = [encode_request(text, **options) for text in texts]
    commands = {"spanloom": (*SPANLOOM, "serve", model, "--port", "0", "--precision", "fp32")}
    if with_peer:
        commands["peer"] = (sys.executable, "-m", "benchmarks.serving_peer", model)
    predictor = spanloom.load(model, precision="fp32")
    predictor.predict(texts[:CLIENTS], **options)

    rates: dict[str, list[float]] = {contender: [] for contender in ("bulk", *commands)}
    responses: dict[str, list[Response]] = {contender: [] for contender in commands}
    with ExitStack() as stack:
        ports = {contender: stack.enter_context(start_server(*command))[1] for contender, command in commands.items()}
        send_all(ports["spanloom"], requests[:CLIENTS], CLIENTS)  # The peer warms up as it tries its settings.
        for _ in range(passes):
            start = time.perf_counter()
            expected = predictor.predict(texts, **options)
            rates["bulk"].append(len(texts) / (time.perf_counter() - start))
            for contender, port in ports.items():
                answered, seconds = send_all(port, requests, CLIENTS)
                rates[contender].append(len(texts) / seconds)
                responses[contender] += answered

        count = SINGLE_REQUESTS // (10 if workload.generates else 1)
        alone, _ = send_all(ports["spanloom"], requests[:count], 1)
    direct = []
    for text in texts[:count]:
        start = time.perf_counter()
        predictor.predict(text, **options)
        direct.append(time.perf_counter() - start)

    def cells(contender: str, ratios: Any, unit: str, spec: str) -> list[str]:
        same = sum(a == b for a, b in zip(outputs_of(responses[contender]), expected, strict=False))
        latency = format_percentiles(response.seconds for response in responses[contender])
        return [
            f"{np.median(rates[contender]):.0f}",
            format_median(ratios, unit, spec),
            latency,
            f"{same}/{len(texts)}",
        ]

    served = np.array(rates["spanloom"])
    many = [name, f"{np.median(rates['bulk']):.0f}", *cells("spanloom", 100 * served / rates["bulk"], "%", ".0f")]
    many += cells("peer", served / rates["peer"], "x", ".2f") if with_peer else [""] * 4
    waits = format_percentiles((response.seconds for response in alone), ".1f")
    beyond = format_percentiles((response.seconds - response.model_seconds for response in alone), ".2f")
    return many, [name, waits, beyond, format_percentiles(direct, ".1f")]


def watch_memory(folder: Path) -> None:
    """Every text is new. One request in 50 is refused, and after each 100 a client hangs up."""
    model = write_classifier(folder / "tiny", hidden_size=24, intermediate_size=48, num_hidden_layers=1)
    texts = (f"{text} {number}" for number, text in enumerate(cycle(load_texts(generates=False))))
    print_header("Requests", "Resident MB")
    with start_server(*SPANLOOM, "serve", model, "--port", "0") as (pid, port):
        for done in range(1000, MEMORY_REQUESTS + 1, 1000):
            requests = [encode_request(text, top_k=index % 50) for index, text in enumerate(islice(texts, 1000))]
            statuses = [response.status for response in send_all(port, requests, CLIENTS)[0]]
            assert statuses == ([422] + [200] * 49) * 20
            for request in requests[1::100]:
                with socket.create_connection(("127.0.0.1", port)) as connection:
                    connection.sendall(request)
            if done == 1000 or done % (MEMORY_REQUESTS // 10) == 0:
                print_row(f"{done:,}", f"{memory_kib('VmRSS', pid) * 1024 / 1e6:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[*WORKLOADS, "memory"])
    parser.add_argument("--rows", type=int, help="Use only this many rows.")
    parser.add_argument("--passes", type=int, default=3)
    parser.add_argument("--no-peer", action="store_true", help="Leave out `transformers`.")
    options = parser.parse_args()
    if unknown := {*options.names} - {*WORKLOADS, "memory"}:
        parser.error(f"there is no benchmark {min(unknown)!r}")

    print(f"{cpu_info('model name')}, fp32. Times are in ms: the median, and the 99th percentile.\n")
    with tempfile.TemporaryDirectory() as folder:
        names = [name for name in options.names if name in WORKLOADS]
        if rows := [compare(name, options.rows, options.passes, not options.no_peer, Path(folder)) for name in names]:
            served = ["Served rows/s", "Of `predict`", "Wait", "As `predict`"]
            peer = ["The peer's rows/s", "Against the peer", "Its wait", "As `predict`"]
            print_header(f"{CLIENTS} clients", "`predict`'s rows/s", *served, *peer)
            for many, _ in rows:
                print_row(*many)
            print()
            print_header("One client", "Wait", "Beyond the model's time", "`predict` on one row")
            for _, one in rows:
                print_row(*one)
            print()
        if "memory" in options.names:
            watch_memory(Path(folder))


if __name__ == "__main__":
    main()
