"""Knows released models by name: which to suggest, the hub names of Google's gs:// addresses, and older formats."""

import re
from pathlib import Path
from typing import TypeVar

from spanloom.errors import InputError

# The models that messages and starter recipes suggest.
STARTER_MODEL = "google-t5/t5-small"
STRONGER_MODEL = "google/flan-t5-base"
MULTILINGUAL_MODEL = "google/mt5-small"
ENGLISH_ENCODER = "google-bert/bert-base-cased"
FAST_ENGLISH_ENCODER = "distilbert/distilbert-base-cased"
MULTILINGUAL_ENCODER = "google-bert/bert-base-multilingual-cased"
WIDEST_ENCODER = "FacebookAI/xlm-roberta-base"  # Its vocabulary has scripts that the previous one's lacks.
ENGLISH_SENTENCE_ENCODER = "intfloat/e5-small-v2"
MULTILINGUAL_SENTENCE_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

RELEASE_BUCKET = "gs://t5-data/"
_Name = TypeVar("_Name")
_GS_ADDRESS = re.compile(
    r"gs://t5-data/pretrained_models/(.+?)(?:/(?:model\.ckpt-|checkpoint_)(\d+)|/operative_config\.gin)?/*"
)
_SIZE = "(small|base|large|xl|xxl)"
_RELEASES = {  # a folder's pattern: its hub name, and the step at which each size was released ("" for other sizes)
    r"(?:t5x/t5_)?(small|base|large|3B|11B)": ("google-t5/t5-{}", {"base": 999_900, "large": 1_000_700, "": 1_000_000}),
    rf"(?:t5\.1\.1\.|t5x/t5_1_1_){_SIZE}": ("google/t5-v1_1-{}", {"": 1_000_000}),
    rf"(?:t5\.1\.1\.lm100k\.|t5x/t5_1_1_lm100k_){_SIZE}": ("google/t5-{}-lm-adapt", {"": 1_100_000}),
    rf"(?:mt5/|t5x/mt5_){_SIZE}": ("google/mt5-{}", {"": 1_000_000}),
    rf"byt5/{_SIZE}": ("google/byt5-{}", {"": 1_000_000}),
    rf"t5x/flan_t5_{_SIZE}": (
        "google/flan-t5-{}",
        {"small": 1_198_000, "base": 1_184_000, "large": 1_164_000, "xl": 1_138_000, "xxl": 1_114_000},
    ),
}
_TENSORFLOW_FILE = re.compile(r".*\.ckpt.*\.(index|meta|data-.*)|operative_config\.gin|tf_model\.h5")
_CONVERT_T5 = (
    "Convert it to a Hugging Face folder with a script from src/transformers/models/t5/ in the transformers "
    "repository: convert_t5_original_tf_checkpoint_to_pytorch.py --tf_checkpoint_path … for TensorFlow (in "
    "version 4), or convert_t5x_checkpoint_to_pytorch.py --t5x_checkpoint_path … for t5x; both take --config_file and "
    "--pytorch_dump_path. Then put its spiece.model into that folder."
)
CONVERT_BERT = (
    "Google's releases are on the hub, as google-bert/bert-base-uncased and so on. Convert any other with "
    "src/transformers/models/bert/convert_bert_original_tf_checkpoint_to_pytorch.py from version 4 of the transformers "
    "repository, and put its pytorch_model.bin beside bert_config.json and vocab.txt."
)


def hub_name(name: _Name) -> _Name | str:
    """Translate the gs:// address of a released checkpoint to its hub name. Return any other name unchanged."""
    if not isinstance(name, str) or not name.startswith(RELEASE_BUCKET):
        return name
    address = _GS_ADDRESS.fullmatch(name)
    for pattern, (template, steps) in _RELEASES.items():
        if address and (size := re.fullmatch(pattern, address[1])):
            repository = template.format(size[1].lower())
            step = steps.get(size[1]) or steps[""]
            if address[2] and int(address[2]) != step:
                raise InputError(f"{name}: the hub has that model at step {step} only, as {repository}. {_CONVERT_T5}")
            return repository
    raise InputError(f"{name} is not one of the released T5 checkpoints. If it is TensorFlow's or t5x's: {_CONVERT_T5}")


def reject_unsupported_formats(path: Path) -> None:
    """Raise InputError, with advice on converting it, if `path` is a TensorFlow or t5x checkpoint."""
    entries = path.iterdir() if path.is_dir() else filter(Path.exists, [path])
    names = [entry.name for entry in entries]
    if "bert_config.json" in names and any(name.endswith((".safetensors", ".bin")) for name in names):
        return
    if Path(f"{path}.index").is_file():  # TensorFlow names a checkpoint by the prefix that its files share.
        names.append(f"{path.name}.index")
    if any(map(_TENSORFLOW_FILE.fullmatch, names)):
        is_bert = any((folder / "bert_config.json").is_file() for folder in (path, path.parent))
        advice = CONVERT_BERT if is_bert else _CONVERT_T5
        raise InputError(f"{path} is a TensorFlow checkpoint, which Spanloom can't read. {advice}")
    if any(re.fullmatch(r"checkpoint(_\d+)?|target\..+|config\.gin", name) for name in names):
        raise InputError(f"{path} is a t5x checkpoint, which Spanloom can't read. {_CONVERT_T5}")


def has_seen_no_task(name: str) -> bool:
    """Return whether a hub model was released with pre-training only, and no supervised task."""
    return re.fullmatch(rf"(google/(t5-v1_1|mt5|umt5|byt5)|Salesforce/codet5)-{_SIZE}", name) is not None


def is_instruction_tuned(name: str) -> bool:
    """Return whether a hub name, a gs:// address or a folder is named as the releases of Flan are."""
    return re.search(r"(?<![a-z])flan[-_](t5|ul2)", name.lower()) is not None
