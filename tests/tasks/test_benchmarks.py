"""Each benchmark in each of its layouts. The rows are made up; the layouts are the publishers'."""

import hashlib
import json
import shutil

import openpyxl
import pytest

from spanloom.errors import InputError
from spanloom.recipe.loading import load_recipe
from spanloom.tasks import builtin
from spanloom.tasks.loading import load_splits
from spanloom.tasks.mixtures import task_probabilities
from tests.helpers import builtin_splits, write_files

SHARD = "validation-00000-of-00001.parquet"
PAIR = {"premise": "P.", "hypothesis": "H."}
SENTENCES = {"sentence1": '"One', "sentence2": 'Two"'}
COPA = {"premise": "P.", "choice1": "A.", "choice2": "B.", "question": "cause", "label": 1}
WSC = {"span1_text": "The cat", "span1_index": 2, "span2_text": "it", "span2_index": 5}
WSC_TEXT = {"text": "Ann fed the cat as it cried."}
PASSAGE = "Bo met Al.\n@highlight\nAl left\n@highlight\nBo stayed"
STORY = hashlib.sha1(b"http://example.org/a").hexdigest()
STORY_TEXT = "By Al\n\nIt rained.\n\n@highlight\n\nRain\n\n@highlight\n\nMore?"
ANSWERS = {"text": ["1,000", "about 1,000"], "answer_start": [6, 0]}
QUESTION = {
    "id": "q",
    "question": "How many?",
    "answers": [{"text": text, "answer_start": 0} for text in ANSWERS["text"]],
}


def superglue(folder, row, hub_row, config=None):
    """Return the files of a SuperGLUE task in the publisher's layout and in the hub's."""
    return [{f"superglue/{folder}/val.jsonl": [row]}, {f"superglue/{config or folder.lower()}/{SHARD}": [hub_row]}]


def glue(folder, text, hub_row, name="dev", shard=SHARD):
    """Return the files of a GLUE task in the publisher's layout and in the hub's."""
    return [{f"glue/{folder}/{name}.tsv": text}, {f"glue/{folder.lower().replace('-', '')}/{shard}": [hub_row]}]


# For each task: the input, the target and the references of its one validation row; and that row in each layout.
CASES = {
    "superglue/boolq": (
        ("boolq passage: P. question: q", "True", ["True"]),
        superglue("BoolQ", *({"passage": "P.", "question": "q", "label": label} for label in (True, 1))),
    ),
    "superglue/cb": (
        ("cb hypothesis: H. premise: P.", "contradiction", ["contradiction"]),
        superglue("CB", PAIR | {"label": "contradiction"}, PAIR | {"label": 1}),
    ),
    "superglue/copa": (
        ("copa choice1: A. choice2: B. premise: P. question: cause", "choice2", ["choice2"]),
        superglue("COPA", COPA, COPA),
    ),
    "superglue/multirc": (
        ("multirc question: Q? answer: A paragraph: Sent 1: x Sent 2", "False", ["False"]),
        superglue(
            "MultiRC",
            {
                "idx": 0,
                "passage": {
                    "text": "<b>Sent 1: </b>x<br>Sent 2",
                    "questions": [{"idx": 0, "question": "Q?", "answers": [{"idx": 0, "text": "A", "label": 0}]}],
                },
            },
            {"paragraph": "<b>Sent 1: </b>x<br>Sent 2", "question": "Q?", "answer": "A", "label": 0}
            | {"idx": {"paragraph": 0, "question": 0, "answer": 0}},
        ),
    ),
    "superglue/record": (
        ("record query: @placeholder ran entities: Al, Bo passage: Bo met Al. Al left. Bo stayed", "Al", ["Al", "Bo"]),
        superglue(
            "ReCoRD",
            {
                "idx": 0,
                "passage": {"text": PASSAGE, "entities": [{"start": i, "end": i + 1} for i in (0, 7, 22)]},
                "qas": [{"idx": 0, "query": "@placeholder ran", "answers": [{"text": x} for x in ("Bo", "Al", "Bo")]}],
            },
            {"passage": PASSAGE, "query": "@placeholder ran", "entities": ["Bo", "Al"], "answers": ["Bo", "Al"]}
            | {"idx": {"passage": 0, "query": 0}},
        ),
    ),
    "superglue/rte": (
        ("rte hypothesis: H. premise: P.", "not_entailment", ["not_entailment"]),
        superglue("RTE", PAIR | {"label": "not_entailment"}, PAIR | {"label": 1}),
    ),
    "superglue/wic": (
        ('wic sentence1: "One sentence2: Two" word: w', "False", ["False"]),
        superglue("WiC", *(SENTENCES | {"word": "w", "label": label} for label in (False, 0))),
    ),
    "superglue/wsc": (
        ("wsc: Ann fed the cat as *it* cried.", "the cat", ["False"]),
        superglue("WSC", WSC_TEXT | {"target": WSC, "label": False}, WSC_TEXT | WSC | {"label": 0}, "wsc.fixed"),
    ),
    "glue/cola": (
        ('cola sentence: "Hi', "unacceptable", ["unacceptable"]),
        glue("CoLA", 'src\t0\t*\t"Hi\n', {"sentence": '"Hi', "label": 0}),
    ),
    "glue/sst2": (
        ("sst2 sentence: fine .", "positive", ["positive"]),
        glue("SST-2", "sentence\tlabel\nfine . \t1\n", {"sentence": "fine . ", "label": 1}),
    ),
    "glue/mrpc": (
        ('mrpc sentence1: "One sentence2: Two"', "equivalent", ["equivalent"]),
        glue(
            "MRPC", '\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t7\t8\t"One\tTwo"\n', SENTENCES | {"label": 1}
        ),
    ),
    "glue/qqp": (
        ("qqp question1: A? question2: B?", "duplicate", ["duplicate"]),
        glue(
            "QQP",
            "id\tquestion1\tquestion2\tis_duplicate\n0\tA?\tB?\t1\n",
            {"question1": "A?", "question2": "B?", "label": 1},
        ),
    ),
    "glue/stsb": (
        ('stsb sentence1: "One sentence2: Two"', "3.2", ["3.2"]),
        glue("STS-B", 'sentence1\tsentence2\tscore\n"One\tTwo"\t3.100\n', SENTENCES | {"label": 3.0999999046325684}),
    ),
    "glue/mnli_mismatched": (
        ("mnli hypothesis: H. premise: P.", "neutral", ["neutral"]),
        glue(
            "MNLI",
            "sentence1\tsentence2\tlabel1\tgold_label\nP.\tH.\tentailment\tneutral\n",
            PAIR | {"label": 1},
            "dev_mismatched",
            "validation_mismatched-00000-of-00001.parquet",
        ),
    ),
    "glue/qnli": (
        ("qnli question: Q? sentence: S.", "entailment", ["entailment"]),
        glue(
            "QNLI", "question\tsentence\tlabel\nQ?\tS.\tentailment\n", {"question": "Q?", "sentence": "S.", "label": 0}
        ),
    ),
    "glue/rte": (
        ("rte sentence1: P. sentence2: H.", "entailment", ["entailment"]),
        [
            *glue(
                "RTE",
                "sentence1\tsentence2\tlabel\nP.\tH.\tentailment\n",
                {"sentence1": "P.", "sentence2": "H.", "label": 0},
            ),
            {"superglue/RTE/val.jsonl": [PAIR | {"label": "entailment"}]},
        ],
    ),
    "glue/wnli": (
        ('wnli sentence1: "One sentence2: Two"', "entailment", ["entailment"]),
        glue("WNLI", 'sentence1\tsentence2\tlabel\n"One\tTwo"\t1\n', SENTENCES | {"label": 1}),
    ),
    "squad": (
        ("question: How many ? context: about 1 , 000 é .", "1 , 000", ["1 , 000", "about 1 , 000"]),
        [
            {
                "squad/dev-v1.1.json": json.dumps(
                    {"data": [{"paragraphs": [{"context": "about 1,000 é.", "qas": [QUESTION]}]}]}
                )
            },
            {f"squad/plain_text/{SHARD}": [QUESTION | {"context": "about 1,000 é.", "answers": ANSWERS}]},
        ],
    ),
    "cnn_dailymail": (
        ("summarize: By Al . It rained.", "Rain .\nMore?", ["Rain .\nMore?"]),
        [
            {
                "cnn_dailymail/url_lists/all_val.txt": "http://example.org/a\n",
                f"cnn_dailymail/cnn/stories/{STORY}.story": STORY_TEXT,
                "cnn_dailymail/dailymail/stories/other.story": "Not listed.",
            },
            {f"cnn_dailymail/3.0.0/{SHARD}": [{"article": "By Al . It rained.", "highlights": "Rain .\nMore?"}]},
        ],
    ),
    "wmt_en_de": (
        ("translate English to German: Hi.", "Hallo.", ["Hallo."]),
        [
            {"wmt/dev/newstest2013.en": "Hi.\nLost\n", "wmt/dev/newstest2013.de": "Hallo.\n\n"},
            {f"wmt/de-en/{SHARD}": [{"translation": {"de": "Hallo.", "en": "Hi."}}]},
        ],
    ),
    "wmt_en_ro": (
        ("translate English to Romanian: Hi.", "Salut.", ["Salut."]),
        [
            {
                f"wmt/dev/newsdev2016-roen-{side}.sgm": f'<doc>\n<p>\n<seg id="1">{text}</seg>\n</p>\n</doc>\n'
                for side, text in (("ref.en", "Hi."), ("src.ro", "Salut."))
            }
        ],
    ),
    "esnli": (
        ("explain nli hypothesis: H. premise: P.", "neutral explanation: a, b", ["neutral"]),
        [
            {"e-snli/esnli_dev.csv": 'pairID,gold_label,Sentence1,Sentence2,Explanation_1\n1,neutral,P.,H.,"a, b"\n'},
            {"e-snli/plain_text/validation/0000.parquet": [PAIR | {"label": 1, "explanation_1": "a, b"}]},
            {"e-snli/dev.tsv": "unique_key\tlabel\tpremise\thypothesis\texplanation1\n1\t0\tP.\tH.\ta, b\n"},
        ],
    ),
    "cos_e": (
        ("explain cos_e question: Q? choice: x choice: y", "y explanation: so", ["y"]),
        [
            {
                "cos-e/v1.11/dev_rand_split.jsonl": [
                    {
                        "id": "1",
                        "answerKey": "B",
                        "question": {
                            "stem": "Q?",
                            "choices": [{"label": "A", "text": "x"}, {"label": "B", "text": "y"}],
                        },
                    }
                ],
                "cos-e/v1.11/cose_dev_v1.11_processed.jsonl": [
                    {"id": key, "explanation": {"open-ended": why}} for key, why in (("0", "no"), ("1", "so"))
                ],
            },
            {
                f"cos-e/v1.11/{SHARD}": [
                    {"question": "Q?", "choices": ["x", "y"], "answer": "y", "abstractive_explanation": "so"}
                ]
            },
        ],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_every_layout_gives_the_t5_input_and_target(data, name):
    expected, layouts = CASES[name]
    for files in layouts:
        shutil.rmtree(data, ignore_errors=True)
        write_files(data, files)
        (record,) = builtin_splits(name, ["validation"])["validation"]
        assert (record.input.string, record.target, record.references) == expected, list(files)


def test_dpr_and_the_diagnostic_sets_are_read_in_each_layout(data):
    row = {
        "sentence": "Bees like flowers as they, too, smell.",
        "pronoun": "they",
        "candidates": ["Bees", "flowers"],
        "label": 1,
    }
    official = f"{row['sentence']}\nthey\nBees,flowers\nflowers\n\n"
    for files in ({"dpr/plain_text/train-00000-of-00001.parquet": [row]}, {"dpr/train.c.txt": official}):
        write_files(data, files)
        (record,) = builtin_splits("dpr_v001_simple", ["train"])["train"]
        assert (record.input.string, record.target) == ("wsc: Bees like flowers as *they*, too, smell.", "flowers")
    write_files(data, {"superglue/AX-b/AX-b.jsonl": [{"sentence1": "P.", "sentence2": "H.", "label": "entailment"}]})
    write_files(data, {"superglue/axg/test-00000-of-00001.parquet": [PAIR | {"label": 0}]})
    for name in ("super_glue_axb_v102", "superglue/axg"):
        (record,) = builtin_splits(name)["test"]
        assert (record.input.string, record.target) == ("rte hypothesis: H. premise: P.", "entailment")


def test_hidden_labels_make_a_split_unlabelled_in_any_layout(data):
    test = "test-00000-of-00001.parquet"
    files = {
        "glue/CoLA/test.tsv": "index\tsentence\n0\tHi\n",
        f"glue/stsb/{test}": [SENTENCES | {"label": -1.0}],
        f"superglue/cb/{test}": [PAIR | {"label": -1}],
        f"superglue/record/{test}": [CASES["superglue/record"][1][1][f"superglue/record/{SHARD}"][0] | {"answers": []}],
        "superglue/WSC/test.jsonl": [WSC_TEXT | {"target": WSC}],
    }
    write_files(data, files)
    for name in ("glue/cola", "glue/stsb", "superglue/cb", "superglue/record", "superglue/wsc"):
        split = builtin_splits(name, ["test"])["test"]
        assert (len(split), split.labelled) == (1, False), name


def test_a_split_with_a_missing_shard_counts_as_missing(data):
    write_files(data, {"superglue/rte/validation-00000-of-00002.parquet": [PAIR | {"label": 1}]})
    with pytest.raises(InputError, match="is not in"):
        builtin_splits("superglue/rte", ["validation"])


def test_a_benchmark_task_converts_a_user_file(tmp_path):
    write_files(
        tmp_path,
        {"user.jsonl": [{"question": "Who?", "context": "Al.", "answers": {"text": ["Al"]}}], "bad.csv": "a,b\n1,2\n"},
    )
    (record,) = builtin_splits("squad", ["validation"], [f"tasks.squad.validation={tmp_path}/user.jsonl"])["validation"]
    assert record.input.string == "question: Who ? context: Al ."
    with pytest.raises(InputError, match=r"bad\.csv, line 2 is not a row of SQuAD .* lacks 'question'"):
        builtin_splits("squad", ["validation"], [f"tasks.squad.validation={tmp_path}/bad.csv"])
    recipe = load_recipe({"tasks": {"mine": {"like": "squad", "test": "user.jsonl", "metrics": ["qa_f1"]}}})[0]
    mine = recipe.tasks["mine"]
    assert (mine.available_splits, mine.truncate, mine.allow_unknown) == (["test"], "context", False)


def test_every_name_resolves_and_survives_being_written_out():
    registered = [
        "esnli_and_cos_e_to_circa_nli_unmatched948",
        "esnli_50000_explanations",
        "circa_v100_nli_relaxed_matched13",
    ]
    names = [*builtin.all_names(), *registered, "glue_wnli_v002", "super_glue_wic_v102"]
    for name in names:
        recipe = load_recipe({}, also=[name])[0]
        assert name in recipe.tasks or name in recipe.mixtures
        assert load_recipe(recipe.as_written())[0] == recipe


def test_the_wt5_mixtures_have_the_published_shares():
    def percents(name):
        recipe = load_recipe({}, also=[name])[0]
        sizes = {task: 1 for task, settings in recipe.tasks.items() if "train" in settings.available_splits}
        return [round(100 * share, 2) for share in task_probabilities(name, recipe.mixtures, sizes).values()]

    assert percents("esnli_and_cos_e_to_circa_zero_shot") == [49.56, 49.56, 0.88]
    assert percents("esnli_and_cos_e_to_circa_nli_relaxed_unmatched13") == [48.66, 48.66, 0.86, 1.82]
    assert percents("esnli_cos_e_transfer") == [49.56, 49.56, 0.88]
    assert percents("cos_e_1000_explanations") == [10.27, 89.73]


REAL_SIZES = {  # Of the train and validation splits, or of the validation split alone.
    "superglue/boolq": (32, 3270),
    "superglue/cb": (250, 56),
    "superglue/copa": (400, 100),
    "superglue/multirc": (27_243, 4848),
    "superglue/rte": (2490, 277),
    "superglue/wic": (5428, 638),
    "superglue/wsc": (259, 104),
    "glue/cola": (8551, 1043),
    "glue/mrpc": (3668, 408),
    "glue/stsb": (5749, 1500),
    "cos_e": (9741, 1221),
    "glue/sst2": (872,),
    "superglue/record": (32,),
    "squad": (10_570,),
    "cnn_dailymail": (1000,),
    "wmt_en_de": (3000,),
    "esnli": (9842,),
}


@pytest.mark.parametrize("name", REAL_SIZES)
@pytest.mark.slow
def test_the_real_files_have_their_published_sizes(public_data, name):
    splits = builtin_splits(name, ["train", "validation"][-len(REAL_SIZES[name]) :])
    assert tuple(map(len, splits.values())) == REAL_SIZES[name]
    assert bool(splits["validation"].note) == (name in ("superglue/record", "cnn_dailymail", "esnli"))
    if name == "superglue/multirc":
        assert splits["validation"].groups().max() + 1 == 953


def test_every_real_wsc_pronoun_is_marked(public_data):
    for split in builtin_splits("superglue/wsc", training=False).values():
        for record in split:
            before, pronoun, after = record.input.string.split("*")
            assert pronoun.casefold() == record.cells["span2_text"].strip(',."').casefold()
            assert "".join((before + pronoun + after).split()) == "".join(f"wsc: {record.cells['text']}".split())


def test_a_benchmark_task_reads_user_files_in_any_table_format(tmp_path):
    def first_record(like, name, **settings):
        task = load_recipe({"tasks": {"t": {"like": like, "test": f"{tmp_path}/{name}"} | settings}})[0].tasks["t"]
        record = load_splits("t", task)["test"][0]
        return record.input.string, record.target

    book = openpyxl.Workbook()
    for title in ("train", "held out"):
        for row in (["Sentence", "Label"], [title, 1]):
            (book[title] if title in book else book.create_sheet(title)).append(row)
    book.save(tmp_path / "a.xlsx")
    expected = ("sst2 sentence: held out", "positive")
    assert first_record("glue/sst2", "a.xlsx#held out") == expected
    assert first_record("glue/sst2", "a.xlsx", format={"sheet": "held out"}) == expected
    files = {
        "title.csv": "Reviews, 2024\nsentence,label\nheld out,1\n",
        "bare.tsv": '"held out"\t1\n',
        "sts.csv": "Sentence1,Sentence2,Score\na,b,2.5\n",
        "qa.csv": "Question,Context,Answer\nq,c,a.\n",
    }
    write_files(tmp_path, files)
    assert first_record("glue/sst2", "title.csv") == expected
    assert (
        first_record("glue/sst2", "bare.tsv", format={"columns": ["sentence", "label"], "quoting": "csv"}) == expected
    )
    assert first_record("glue/stsb", "sts.csv")[1] == "2.4"
    assert (first_record("squad", "qa.csv")[1], first_record("squad", "qa.csv", target="{answer}")[1]) == ("a .", "a.")
