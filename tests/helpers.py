"""Tiny models, generated data and comparisons that tests share."""

import csv
import io
import json
import os
import random
import signal
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pyarrow.parquet
import sentencepiece
import tokenizers
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from spanloom.devices.hardware import Hardware
from spanloom.models.albert.config import AlbertConfig
from spanloom.models.architectures import architecture_of
from spanloom.models.bert.config import BertConfig
from spanloom.models.deberta.config import DebertaConfig
from spanloom.models.distilbert.config import DistilBertConfig
from spanloom.models.electra.config import ElectraConfig
from spanloom.models.huggingface import load_model, read_config, save_pretrained
from spanloom.models.loss import DEFAULT_LOSS
from spanloom.models.modernbert.config import ModernBertConfig
from spanloom.models.mpnet.config import MPNetConfig
from spanloom.models.t5.config import T5Config
from spanloom.models.weights import fresh_model, named_tensors
from spanloom.recipe.loading import load_recipe
from spanloom.storage.sequences import Sequences
from spanloom.tasks.examples import Example, Seq2SeqExamples
from spanloom.tasks.loading import load_splits
from spanloom.tokenization.tokenizer import WORDPIECE, Tokenizer
from spanloom.tokenization.vocabulary import train_wordpiece
from spanloom.trainer import stages

CPU = torch.device("cpu")
PLAIN = Hardware(CPU, "fp32", compile=False)
TINY = T5Config(vocab_size=128, d_model=32, d_kv=8, d_ff=64, num_heads=3, num_layers=2, dropout_rate=0.0)
TINY_1_1 = TINY.changed(feed_forward_proj="gated-gelu", tie_word_embeddings=False, scale_decoder_outputs=False)

WORDS = {
    "fruit": ["apple", "pear", "plum", "cherry", "grape", "lemon"],
    "animal": ["horse", "tiger", "mouse", "zebra", "whale", "fox"],
    "tool": ["hammer", "wrench", "drill", "saw", "chisel", "jack"],
}
FILLER = ["the", "a", "very", "old", "new", "quick", "small", "big", "is", "here", "there", "today"]


def random_examples(lengths, seed=0, vocabulary=100):
    """Return an example of random ids for each (input length, target length)."""
    generator = np.random.default_rng(seed)
    return [Example(*(np.append(generator.integers(3, vocabulary, n - 1), 1) for n in pair)) for pair in lengths]


def mixed_examples(count, seed=0, longest=(40, 12)):
    """Return examples of random lengths, up to the `longest` (input length, target length)."""
    generator = np.random.default_rng(seed)
    return random_examples(generator.integers(1, np.add(longest, 1), (count, 2)).tolist(), seed)


def as_examples(examples):
    return Seq2SeqExamples(Sequences.of(e.input for e in examples), Sequences.of(e.target for e in examples))


def padded(examples, device=CPU):
    """Return the examples as padded keyword arguments for an encoder-decoder of `transformers`."""
    inputs = pad_sequence([torch.from_numpy(e.input) for e in examples], True, 0).to(device)
    labels = pad_sequence([torch.from_numpy(e.target) for e in examples], True, -100).to(device)
    return {"input_ids": inputs, "attention_mask": inputs != 0, "labels": labels}


def loss_and_gradients(model, batches, keys=None, loss_fn=DEFAULT_LOSS):
    """Return the summed loss over `batches`, and its gradients by their Hugging Face names."""
    model.zero_grad()
    total = 0.0
    for batch in batches:
        loss = sum(model(batch, keys, loss_fn).values())
        loss.backward()
        total += loss.item()
    tensors = named_tensors(model)
    return total, {name: tensor.grad.clone() for name, tensor in tensors.items() if tensor.grad is not None}


def assert_near(actual, expected, tolerance):
    """Assert that two dicts of tensors agree. Each error is relative to the norm of the expected tensor."""
    assert actual.keys() == expected.keys()
    for name in expected:
        error = (actual[name].cpu() - expected[name].cpu()).norm() / expected[name].cpu().norm().clamp(min=1e-12)
        assert error <= tolerance, f"{name} is off by {error:.2e}"


def text_logits(model, batch):
    """Return an encoder-decoder's logits [T, V] for the batch's targets."""
    return model.head("text")(model.features(batch)["text"])


def save_model(model, folder, **options):
    tensors = {name: tensor.detach for name, tensor in named_tensors(model).items()}
    save_pretrained(model.config, tensors, folder, **options)


def load_spanloom(folder):
    return load_model(Path(folder), read_config(Path(folder)), CPU)


def load_transformers(folder):
    model, report = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model.eval()


def sentences(count, seed=0):
    """Return distinct (text, kind) rows, in which one word of the text determines the kind."""
    generator = random.Random(seed)
    rows = {}
    while len(rows) < count:
        kind = generator.choice(list(WORDS))
        words = [*generator.sample(FILLER, generator.randint(1, 5)), generator.choice(WORDS[kind])]
        generator.shuffle(words)
        rows[" ".join(words)] = kind
    return list(rows.items())


def train_sentencepiece(path, **options):
    lines = [f"kind: {text} {kind}" for text, kind in sentences(300)] + ["0123456789 .,?!'-=_ ABCDEFNY"] * 5
    model = io.BytesIO()
    settings = {"vocab_size": 100, "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "character_coverage": 1.0}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, minloglevel=2, hard_vocab_limit=False, **settings | options
    )
    path.write_bytes(model.getvalue())
    return path


def write_tiny_model(folder, config=TINY, seed=0):
    """Write a Hugging Face folder whose tokenizer has ten sentinels, and fewer ids than the embedding has rows."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer_config.json").write_text('{"extra_ids": 10}')
    Tokenizer.load(train_sentencepiece(folder / "spiece.model")).save(folder)
    save_model(fresh_model(config, seed, CPU), folder)
    return folder


def write_csv(path, header, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def json_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def weights_bytes(run, step):
    return (run / "checkpoints" / str(step) / "weights" / "rank-0.safetensors").read_bytes()


def snapshot(folder):
    """Return every file's bytes, to show that a command changed nothing."""
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def builtin_splits(name, wanted=("train", "validation", "test"), overrides=(), training=True):
    return load_splits(name, load_recipe({}, overrides, also=[name])[0].tasks[name], wanted, training=training)


def parquet(rows):
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), content)
    return content.getvalue()


def write_files(folder, files):
    """Write each file from bytes, text or a list of rows. Rows become Parquet or JSON Lines, as the name says."""
    for name, content in files.items():
        if isinstance(content, list):
            content = parquet(content) if name.endswith(".parquet") else "".join(f"{json.dumps(r)}\n" for r in content)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def prose(count, seed=0):
    """Return distinct documents of a few sentences and lines, in which each word predicts the next one."""
    generator = random.Random(seed)
    words = [*FILLER, *(word for group in WORDS.values() for word in group)]
    documents = {}
    while len(documents) < count:
        lines = []
        for _ in range(generator.randint(1, 3)):
            starts = [generator.randrange(len(words)) for _ in range(generator.randint(1, 3))]
            phrases = [(words * 2)[start : start + generator.randint(3, 9)] for start in starts]
            lines.append(" ".join(" ".join(phrase) + "." for phrase in phrases))
        documents["\n".join(lines)] = None
    return list(documents)


_TINY_SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "max_position_embeddings": 66,
    "initializer_range": 0.1,
    "dropout_rate": 0.0,
}
TINY_BERT = BertConfig().changed(**_TINY_SIZES)
_TINY_DEBERTA = DebertaConfig().changed(**_TINY_SIZES, position_buckets=8, max_relative_positions=24)
# A row here puts a family, or a variant of one, through every test in models/test_encoders.py.
TINY_ENCODERS = {
    "bert": TINY_BERT,
    "roberta": TINY_BERT.changed(model_type="roberta", pad_token_id=1, type_vocab_size=1),
    "xlm-roberta": TINY_BERT.changed(model_type="xlm-roberta", pad_token_id=1, type_vocab_size=1),
    "camembert": TINY_BERT.changed(model_type="camembert", pad_token_id=1, type_vocab_size=1),
    "distilbert": DistilBertConfig(
        dim=32, n_layers=2, n_heads=4, hidden_dim=48, max_position_embeddings=66, initializer_range=0.1
    ).changed(dropout_rate=0.0),
    "electra": ElectraConfig().changed(**_TINY_SIZES, embedding_size=16),
    "mpnet": MPNetConfig().changed(**_TINY_SIZES),
    "albert": AlbertConfig().changed(**_TINY_SIZES | {"num_hidden_layers": 3}, embedding_size=16),
    "deberta-v2": _TINY_DEBERTA.changed(conv_kernel_size=3, conv_act="gelu"),
    "deberta-v3": _TINY_DEBERTA,
    "modernbert": ModernBertConfig().changed(
        **_TINY_SIZES,
        local_attention=24,
        pad_token_id=0,
        bos_token_id=1,
        cls_token_id=1,
        eos_token_id=2,
        sep_token_id=2,
    ),
}


def write_tiny_bert(folder, family="bert"):
    """Write a Hugging Face folder with a masked-LM head, and a kind of vocabulary that `family` accepts."""
    folder.mkdir(parents=True, exist_ok=True)
    lines = [*prose(200), *(f"kind: {text}" for text, _ in sentences(100))]
    if family != "roberta" and WORDPIECE in architecture_of(TINY_ENCODERS[family]).tokenizers:
        tokenizer = train_wordpiece(lines, 110, False, False)
    else:
        trained = tokenizers.ByteLevelBPETokenizer()
        special = ["<s>", "<pad>", "</s>", "<unk>", tokenizers.AddedToken("<mask>", lstrip=True)]
        trained.train_from_iterator(lines, 320, special_tokens=special, show_progress=False)
        tokenizer = Tokenizer(json.loads(trained.to_str()))
    tokenizer.save(folder)
    overrides = {"vocab_size": tokenizer.size, "pad_token_id": tokenizer.pad_id, "heads": {"masked_lm": True}}
    save_model(fresh_model(TINY_ENCODERS[family].changed(**overrides), 0, CPU), folder)
    return folder


def stop_at(monkeypatch, step, signal_number=signal.SIGTERM):
    """Send this process a signal right after training logs `step`."""
    log_step = stages._log_step

    def log_and_signal(logs, result, speed):
        log_step(logs, result, speed)
        if result.position.step == step:
            signal.raise_signal(signal_number)

    monkeypatch.setattr(stages, "_log_step", log_and_signal)


@contextmanager
def started(commands):
    """Start a process for each (command, environment), and kill them all when the block ends."""
    with ExitStack() as stack:
        processes = []
        for command, environment in commands:
            process = subprocess.Popen(
                list(map(str, command)),
                env=os.environ | environment,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes
