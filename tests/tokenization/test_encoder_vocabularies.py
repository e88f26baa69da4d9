"""The vocabularies of ALBERT, DeBERTa, ELECTRA and MPNet give the ids of `transformers`, from each kind of file."""

import json
import shutil

import pytest
import transformers

import spanloom
from spanloom.sources.lookup import find_tokenizer
from spanloom.tokenization.tokenizer import Tokenizer
from tests.helpers import FILLER, train_sentencepiece

TEXTS = [
    "The ``old''  fox, ABBA.\nnew\tsaw ",
    " Café ﬁg ２ 東京 😀",
    "a [MASK] <mask> b[SEP]c [CLS] </s> [UNK]",
    "hammer's 12-3?!",
    "",
]
ALBERT_IDS = {"pad_id": 0, "unk_id": 1, "eos_id": -1, "control_symbols": ["[CLS]", "[SEP]", "[MASK]"]}
DEBERTA_IDS = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3, "byte_fallback": True, "vocab_size": 360}
DEBERTA_IDS |= {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"}
WORDPIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *FILLER, "cafe", "fox", "ham", "##mer", "東", "[", "]", "b"]


def write_released_files(folder, model_type, settings):
    """Write a vocabulary in the form in which the family was first released, with no tokenizer.json."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if model_type == "albert":
        train_sentencepiece(folder / "spiece.model", **ALBERT_IDS, user_defined_symbols=['"', "-", "é"])
    elif model_type == "deberta-v2":
        train_sentencepiece(folder / "spm.model", **DEBERTA_IDS)
    else:
        pieces = ["<s>", "<pad>", "</s>", "<unk>", *WORDPIECES, "<mask>"] if model_type == "mpnet" else WORDPIECES
        (folder / "vocab.txt").write_text("\n".join(pieces), encoding="utf-8")
    return folder


def assert_same_ids(tokenizer, reference, texts=TEXTS):
    assert tokenizer.plain_ids(texts) == reference(texts, add_special_tokens=False).input_ids
    first, second = tokenizer.plain_ids(texts[:2])
    pair = [tokenizer.start_id, *first, *tokenizer.separator_ids, *second, tokenizer.end_id]
    assert pair == reference(*texts[:2]).input_ids
    special_ids = reference.pad_token_id, reference.unk_token_id, reference.mask_token_id
    assert (tokenizer.pad_id, tokenizer.unknown_id, tokenizer.mask_id) == special_ids
    assert tokenizer.size == len(reference)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("albert", {}),
        ("albert", {"tokenizer_class": "AlbertTokenizer", "do_lower_case": False, "keep_accents": True}),
        ("deberta-v2", {"do_lower_case": False, "vocab_type": "spm"}),
        ("deberta-v2", {"tokenizer_class": "DebertaV2TokenizerFast", "do_lower_case": True, "split_by_punct": True}),
        ("electra", {"do_lower_case": True}),
        ("mpnet", {"do_lower_case": True}),
    ],
)
def test_each_form_gives_the_ids_of_transformers(model_type, settings, tmp_path, log_text):
    released = write_released_files(tmp_path / "released", model_type, settings)
    reference = transformers.AutoTokenizer.from_pretrained(released)
    tokenizer = find_tokenizer(released)
    assert_same_ids(tokenizer, reference)

    reference.save_pretrained(tmp_path / "json")
    shutil.copy(released / "config.json", tmp_path / "json")
    assert_same_ids(find_tokenizer(tmp_path / "json"), transformers.AutoTokenizer.from_pretrained(tmp_path / "json"))

    (tmp_path / "saved").mkdir()
    tokenizer.save(tmp_path / "saved")
    without_model = Tokenizer.load(tmp_path / "saved")  # as a corpus holds it
    assert without_model.spec == tokenizer.spec and without_model.is_compatible_with(tokenizer)
    shutil.copy(released / "config.json", tmp_path / "saved")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")(TEXTS).input_ids == reference(TEXTS).input_ids
    assert not log_text()


@pytest.mark.parametrize("model_type", ["albert", "deberta-v2", "mpnet"])
def test_the_pieces_of_a_word_are_masked_together(model_type, tmp_path):
    tokenizer = find_tokenizer(write_released_files(tmp_path / "released", model_type, {}))
    (ids,) = tokenizer.plain_ids(["hammermer hammermer"])
    assert len(ids) > 2 and sum(tokenizer.begins_word[id_] for id_ in ids) == 2


@pytest.mark.parametrize("model_type", ["albert", "deberta-v2", "electra", "mpnet"])
def test_a_model_pretrains_from_a_config_file_on_a_corpus_of_its_own_vocabulary(model_type, corpus, tmp_path):
    released = write_released_files(tmp_path / "released", model_type, {})
    spanloom.build_corpus(corpus.parent / "text.jsonl", tokenizer=released, out=tmp_path / "corpus")
    keys = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 16}
    keys |= {"relative_attention": True, "share_att_key": True, "pos_att_type": "p2c|c2p"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type} | keys))
    recipe = {"model": {"config": tmp_path / "config.json"}, "tasks": {"text": {"corpus": tmp_path / "corpus"}}}
    spanloom.run(recipe | {"train": {"steps": 2, "batch_size": 4}}, out=tmp_path / "run")
    fill_mask = transformers.pipeline("fill-mask", str(tmp_path / "run/model"))
    assert fill_mask.model.config.model_type == model_type
    assert fill_mask(f"the {fill_mask.tokenizer.mask_token} fox")


@pytest.mark.parametrize(
    ("name", "file"),
    [("albert/albert-base-v2", "spiece.model"), ("sentence-transformers/all-mpnet-base-v2", "vocab.txt")],
)
@pytest.mark.slow
def test_a_released_vocabulary_gives_the_same_ids_without_its_tokenizer_json(name, file, tmp_path):
    from huggingface_hub import hf_hub_download

    for needed in ("config.json", "tokenizer_config.json", file):
        shutil.copy(hf_hub_download(name, needed), tmp_path)
    reference = transformers.AutoTokenizer.from_pretrained(name)
    texts = [*TEXTS, "a long text " * 100]  # MPNet's tokenizer.json would cut it, and pad the others.
    assert_same_ids(find_tokenizer(name), reference, texts)
    assert_same_ids(find_tokenizer(tmp_path), reference, texts)
