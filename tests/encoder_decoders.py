"""A tiny random model of each encoder-decoder family, made by `transformers`, with the family's kind of tokenizer."""

import json

import pytest
import tokenizers
import torch
import transformers

from spanloom.batching.ragged import ragged_batch
from spanloom.tokenization.tokenizer import Tokenizer
from tests.helpers import assert_near, loss_and_gradients, padded, prose, text_logits, train_sentencepiece, write_files

SENTINELS = [f"<extra_id_{number}>" for number in range(100)]
CODE = "def area(radius):\n\n    return 3.14 * radius ** 2  # m²\n\tpass"


def write_sentencepiece(folder):
    train_sentencepiece(folder / "spiece.model")
    write_files(folder, {"tokenizer_config.json": '{"tokenizer_class": "T5Tokenizer", "extra_ids": 100}'})


def write_umt5_tokenizer(folder):
    """It has byte fallback, and an <s> that is never used."""
    train_sentencepiece(folder / "spiece.model", bos_id=2, unk_id=3, byte_fallback=True, vocab_size=360)
    Tokenizer.load(folder / "spiece.model").save(folder)


def flagged(content, lstrip=False):
    return {"content": content, "single_word": False, "lstrip": lstrip, "rstrip": False, "normalized": True}


def write_byte_config(folder):
    settings = {"tokenizer_class": "ByT5Tokenizer", "extra_ids": 125}
    write_files(folder, {"tokenizer_config.json": json.dumps(settings)})


def write_bpe_files(folder):
    """The sentinels end the vocabulary, in falling order, and swallow the space before them."""
    trained = tokenizers.ByteLevelBPETokenizer()
    special = ["<pad>", "<s>", "</s>", "<unk>", "<mask>"]
    trained.train_from_iterator([*prose(100), *[CODE] * 20], 400, special_tokens=special, show_progress=False)
    trained.save_model(str(folder))
    vocabulary = trained.get_vocab()
    vocabulary |= {token: id_ for id_, token in enumerate(SENTINELS[::-1], len(vocabulary))}
    added = {vocabulary[token]: flagged(token, token not in special[:4]) for token in (*special, *SENTINELS)}
    settings = {
        "tokenizer_class": "RobertaTokenizer",
        "additional_special_tokens": SENTINELS,
        "added_tokens_decoder": {id_: entry | {"special": True} for id_, entry in added.items()},
    }
    write_files(folder, {"vocab.json": json.dumps(vocabulary), "tokenizer_config.json": json.dumps(settings)})


V1_1 = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
FAMILIES = {  # the model type, the config's keys, and the function that writes the tokenizer
    "t5": ("t5", {"vocab_size": 256}, write_sentencepiece),
    "t5-1.1": ("t5", V1_1 | {"vocab_size": 256}, write_sentencepiece),
    "mt5": ("mt5", V1_1 | {"vocab_size": 256}, write_sentencepiece),
    "umt5": ("umt5", V1_1 | {"vocab_size": 512}, write_umt5_tokenizer),
    "byt5": ("t5", V1_1 | {"vocab_size": 384, "num_layers": 3, "num_decoder_layers": 1}, write_byte_config),
    "codet5": ("t5", {"vocab_size": 500, "eos_token_id": 2, "bos_token_id": 1}, write_bpe_files),
}


def write_family(folder, family):
    model_type, keys, write_tokenizer = FAMILIES[family]
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_heads": 3, "num_layers": 2, "decoder_start_token_id": 0}
    config = transformers.AutoConfig.for_model(model_type, **sizes | keys)
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    if not keys.get("tie_word_embeddings", True):  # transformers ties a fresh model whatever its config says.
        model.lm_head.weight = torch.nn.Parameter(torch.randn(config.vocab_size, 32) / 32**0.5)
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            tensor += torch.randn_like(tensor) * (0.2 * ("layer_norm" in name) + ("bias" in name))
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def assert_equals_transformers(model, reference, examples, tolerance):
    output = reference(**padded(examples))
    output.loss.backward()
    count = sum(len(example.target) for example in examples)
    batch = ragged_batch(examples)
    loss, gradients = loss_and_gradients(model, [batch])

    logits = text_logits(model, batch)
    assert_near({"logits": logits}, {"logits": output.logits[padded(examples)["labels"] != -100]}, tolerance / 10)
    assert loss / count == pytest.approx(output.loss.item(), rel=1e-5)
    expected = {name: tensor.grad * count for name, tensor in reference.named_parameters()}
    assert_near(gradients, expected, tolerance)
