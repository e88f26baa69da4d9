import pytest

from tests import encoder_decoders
from tests.models.test_modernbert import write_tokenizer


@pytest.fixture(scope="session")
def tiny_tokenizers(tmp_path_factory, tiny_model, tiny_bert, tiny_roberta):
    """The folder of each kind of tokenizer."""
    folders = {"unigram": tiny_model, "wordpiece": tiny_bert, "byte-level BPE": tiny_roberta}
    writers = {
        "byte fallback": encoder_decoders.write_umt5_tokenizer,
        "bytes": encoder_decoders.write_byte_config,
        "BPE files": encoder_decoders.write_bpe_files,
        "BPE with a space mark": lambda folder: write_tokenizer(folder, "metaspace"),
    }
    for name, write in writers.items():
        folders[name] = tmp_path_factory.mktemp("tokenizer")
        write(folders[name])
    return folders
