"""The peer in `serving.py`: Spanloom's server and batcher, with `transformers` in place of the model.

Each joined batch is sorted by length, and run at the batch size that was fastest in a trial.
"""

import sys
import time
from collections.abc import Callable

import torch
import transformers

from benchmarks.serving import CLIENTS, MAX_TOKENS, load_texts
from spanloom.inference.rows import Fields, RowRequest, RowResult
from spanloom.serving.limits import ServerLimits
from spanloom.serving.model import ServedModel
from spanloom.serving.runtime import run_server
from spanloom.serving.server import listen
from spanloom.signals import StopRequest
from spanloom.sources.model_source import find_model

BATCH_SIZES = (1, 4, 8, 16, 32)


class PeerModel(ServedModel):
    batch_size = CLIENTS

    def warm_up(self) -> None:
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(self.name)
        if self.generates:  # transformers 5 has no pipeline for an encoder-decoder.
            self._model = transformers.AutoModelForSeq2SeqLM.from_pretrained(self.name).eval()
        else:
            self._pipeline = transformers.pipeline("text-classification", self.name, top_k=None, device="cpu")
        rows = self.rows(load_texts(self.generates)[-CLIENTS:])
        self.predict(rows[:2], self.request(), lambda: None)
        seconds = {}
        for size in BATCH_SIZES[2:] if self.generates else BATCH_SIZES * 2:
            self.batch_size = size
            start = time.perf_counter()
            self.predict(rows, self.request(), lambda: None)
            seconds[size] = min(time.perf_counter() - start, seconds.get(size, torch.inf))
        self.batch_size = min(seconds, key=seconds.__getitem__)
        trials = ", ".join(f"{size}: {len(rows) / value:.1f}" for size, value in seconds.items())
        print(f"The peer's rows/s by batch size: {trials}", file=sys.stderr)

    @torch.inference_mode()
    def predict(self, rows: list[Fields], request: RowRequest, check_wanted: Callable[[], None]) -> list[RowResult]:
        texts = [row[self.text_field] for row in rows]
        lengths = list(map(len, self._tokenizer(texts).input_ids))
        order = sorted(range(len(texts)), key=lengths.__getitem__)
        run = self._generate if self.generates else self._classify
        results = dict(zip(order, run([texts[index] for index in order]), strict=True))
        return [results[index] for index in range(len(texts))]

    def _classify(self, texts: list[str]) -> list[RowResult]:
        outputs = self._pipeline(texts, batch_size=self.batch_size, truncation=True)
        return [RowResult(labels[0]["label"], {item["label"]: item["score"] for item in labels}) for labels in outputs]

    def _generate(self, texts: list[str]) -> list[RowResult]:
        outputs = []
        for start in range(0, len(texts), self.batch_size):
            inputs = self._tokenizer(texts[start : start + self.batch_size], padding=True, return_tensors="pt")
            ids = self._model.generate(**inputs, max_new_tokens=MAX_TOKENS)
            outputs += self._tokenizer.batch_decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return [RowResult(text.strip()) for text in outputs]


def main(name: str) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = PeerModel(name, find_model(name), ServerLimits())
    model.warm_up()
    with listen("127.0.0.1", 0) as listener, StopRequest() as stop:
        print(f"Serving at http://127.0.0.1:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
        run_server(model, listener, None, stop)


if __name__ == "__main__":
    main(sys.argv[1])
