"""Writes a card's Python code for a runtime: fill in the template, tokenize, run the model, and read its outputs."""

from textwrap import indent

from spanloom.evaluation.encoder_runner import label_classes
from spanloom.exporters.formats import Export
from spanloom.metrics.calibration import logit
from spanloom.models.architectures import architecture_of
from spanloom.models.config import ModelConfig
from spanloom.runs.provenance import TrainedTask
from spanloom.runs.thresholds import with_thresholds
from spanloom.tasks.examples import MASKED_LM
from spanloom.tasks.outputs.labels import threshold_array
from spanloom.tasks.outputs.span import MAX_ANSWER_TOKENS
from spanloom.tasks.outputs.table import OUTPUT_TYPES
from spanloom.tasks.prompt import Prompt
from spanloom.tasks.template import Template, Text
from spanloom.tasks.word_inputs import WORD

GENERATION_SETTINGS = 'settings = json.loads(Path(folder, "generation_config.json").read_text())'
_DEFAULT_INPUT_LENGTH = 512

_TRUNCATION = """\
if tokenizers.__version__.startswith("0."):
    tokenizer.enable_truncation({length})  # This cuts a longer input at its end.
else:
    tokenizer.truncation = tokenizers.Truncation({length})
    tokenizer = tokenizer.compile()"""
_TRUNCATION_WITH_OFFSETS = """\
assert tokenizers.__version__.startswith("0."), "Version 1 gives no offsets. Run: pip install 'tokenizers<1'"
tokenizer.enable_truncation({length})  # This cuts a longer input at its end."""
_WORD_TAGS = """\
words = list({library}.finditer(r"{word}", text))
ends = [end for _, end in tokens.offsets[:-1]]
first_tokens = np.searchsorted(ends, [0, *(word.end() for word in words)], "right")[: len(words)]
tags = [max(labels, key=lambda tag: outputs[token, labels[tag]]) for token in first_tokens if token < len(ends)]
"""
_TAGS = _WORD_TAGS.format(library="re", word=r"\S+") + 'return " ".join(tags)'
_ENTITIES = (
    _WORD_TAGS.format(library="regex", word=WORD.pattern)
    + """\
entities = []
shares_token = np.diff(first_tokens, prepend=-1) == 0  # with the word before, as in Chinese
for word, tag, previous, is_joined in zip(words, tags, ["O", *tags], shares_token):
    if tag != "O" and (is_joined or tag.startswith("I-")) and previous[2:] == tag[2:]:
        entities[-1]["end"] = word.end()
    elif tag != "O":
        entities.append({"type": tag[2:], "start": word.start(), "end": word.end()})
return [entity | {"text": text[entity["start"] : entity["end"]]} for entity in entities]"""
)
_SPAN = f"""\
context = [token for token, part in enumerate(tokens.sequence_ids) if part == tokens.n_sequences - 1]
context = [token for token in context if LAST_TEXT[slice(*tokens.offsets[token])].strip()]
spans = [(first, last) for first in context for last in context if 0 <= last - first < {MAX_ANSWER_TOKENS}]
first, last = max(spans, key=lambda span: outputs[span[0], 0] + outputs[span[1], 1])
if outputs[0].sum() - outputs[first, 0] - outputs[last, 1] > no_answer_threshold:
    return ""
return LAST_TEXT[tokens.offsets[first][0] : tokens.offsets[last][1]].strip()"""
_FILL_MASK = """\
logits = outputs[tokens.ids.index({mask_id}), : tokenizer.get_vocab_size()]  # at the mask
logits[{special_ids}] = -np.inf  # the special tokens
return tokenizer.decode([logits.argmax()]).strip()"""
# By a task's `predicts`: the code that turns `outputs`, the logits of one input, into the prediction.
_DECODING = {
    "label": "return max(labels, key=lambda label: outputs[labels[label]])",
    "labels": "return [label for label, column in labels.items() if outputs[column] > logit_thresholds.get(label, 0)]",
    "number": "return float(outputs[0])",
    "tags": _TAGS,
    "entities": _ENTITIES,
    "span": _SPAN,
}


def untrained_task(config: ModelConfig) -> TrainedTask:
    """Return how to prompt a model that Spanloom trained on no task: with plain text."""
    kind = config.heads.classifier.kind if config.heads.classifier else None
    template = OUTPUT_TYPES[kind].raw_input
    length = min(config.shape.longest_input or _DEFAULT_INPUT_LENGTH, _DEFAULT_INPUT_LENGTH)
    prompt = Prompt(input=template if isinstance(template, str) else list(template), predicts=kind, input_length=length)
    return TrainedTask(prompt=prompt, labels=[], fills_gaps=False)


def _logit_thresholds(task: TrainedTask) -> dict[str, float]:
    thresholds = threshold_array(task.prompt.label_thresholds, task.labels)
    return {} if thresholds is None else dict(zip(task.labels, logit(thresholds).tolist(), strict=True))


def snippet(export: Export, package: str, setup: list[str], run: list[str], head: str | None) -> list[str]:
    """Return the lines of a script that defines and calls `predict(row)` for the model's first task.

    Args:
        export: The model.
        package: The runtime's, to import.
        setup: Code that loads the model from `folder`.
        run: Code that turns one input's `tokens` into `ids`, generated up to the end token, or an encoder's `outputs`.
        head: The head of an encoder that gives those outputs, or None if they are hidden states.
    """
    config = export.model.config
    tasks = with_thresholds(export.provenance, export.scores).tasks
    task = next(iter(tasks.values()), None) or untrained_task(config)
    template = Template(task.prompt.input)
    row = {field: f"<{field}>" for field in template.fields}
    example = template.render(row)
    # A tagger reads its one cell without the template's fixed words.
    texts = {"text": f"row[{template.last_field!r}]"} if task.prompt.output.single_field else _text_code(example)
    constants = []
    if architecture_of(config).generates:
        texts = _text_code(example._replace(second_start=0))
        is_pretrained_only = export.provenance.step >= 0 and not tasks
        if not tasks:
            gap = f"The {export.model.tokenizer.gap_token} is blue."
            row = {"input": gap if is_pretrained_only else "translate English to German: Good morning."}
        keeps_sentinels = task.fills_gaps or is_pretrained_only
        decoding = f"return tokenizer.decode(ids, skip_special_tokens={not keeps_sentinels}).strip()"
    elif head == MASKED_LM:
        tokenizer = export.model.tokenizer
        row = dict.fromkeys(row, f"The sky is {tokenizer.special_tokens['mask_token']}.")
        decoding = _FILL_MASK.format(mask_id=tokenizer.mask_id, special_ids=sorted(tokenizer.special_ids))
    elif head and (classifier := config.heads.classifier):
        decoding = _DECODING.get(task.prompt.predicts or "", "return outputs").replace("LAST_TEXT", [*texts][-1])
        if not task.prompt.output.fixed_outputs:
            constants.append(f"labels = {label_classes(classifier, task.labels)!r}  # the column of each")
        if "logit_thresholds" in decoding:
            constants.append(f"logit_thresholds = {_logit_thresholds(task)!r}  # where a label's is not 0")
        if task.prompt.output.may_abstain:
            constants.append(f"no_answer_threshold = {task.prompt.no_answer_threshold or 0.0}")
    else:
        decoding = "return outputs  # the last hidden state of each token"

    body = [f"{variable} = {expression}" for variable, expression in texts.items()]
    text_or_pair = f"({', '.join(texts)})" if len(texts) > 1 else "text"
    body += [f"(tokens,) = tokenizer.encode_batch([{text_or_pair}])", *run, *decoding.splitlines()]
    truncation = _TRUNCATION_WITH_OFFSETS if "tokens.offsets" in decoding else _TRUNCATION
    return [
        *_imports(package, "\n".join([truncation, *setup, *run, decoding])),
        "",
        'folder = "."  # the folder of this file',
        'tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")',
        *truncation.format(length=task.prompt.input_length).splitlines(),
        *setup,
        *constants,
        *["", "", "def predict(row):"],
        *(indent(line, "    ") for line in body),
        *["", "", f"print(predict({row!r}))"],
    ]


def install_note(package: str, code: list[str]) -> str:
    """Return the sentence that says what a snippet's `code` needs."""
    needs_offsets = any("tokens.offsets" in line for line in code)
    packages = [package, "'tokenizers<1'" if needs_offsets else "tokenizers", *["regex"] * ("import regex" in code)]
    return f"This needs only `pip install {' '.join(packages)}`:"


def _imports(package: str, code: str) -> list[str]:
    """Return the imports that `code` needs."""
    standard = {"json.": "import json", "re.finditer": "import re", "Path(": "from pathlib import Path"}
    others = {"": f"import {package}", "np.": "import numpy as np", "regex.": "import regex"}
    others["tokenizer"] = "import tokenizers"
    standard_lines, other_lines = ([line for use, line in uses.items() if use in code] for uses in (standard, others))
    return [*standard_lines, *[""] * bool(standard_lines), *sorted(other_lines)]


def _text_code(example: Text) -> dict[str, str]:
    """Return code that fills in the template from `row`: for the variable `text`, and for a pair's `second_text`."""
    bounds = {"text": (0, len(example.string))}
    if example.second_start:
        bounds = {"text": (0, example.second_start - 1), "second_text": (example.second_start, len(example.string))}
    expressions = {}
    for variable, (position, end) in bounds.items():
        terms = []
        for field, start, after in example.spans:
            if position <= start < end:
                terms += [repr(example.string[position:start]), f"row[{field!r}]"]
                position = after
        terms.append(repr(example.string[position:end]))
        expressions[variable] = " + ".join(term for term in terms if term != "''") or "''"
    return expressions
