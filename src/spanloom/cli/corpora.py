"""The `tokenizer` and `corpus` commands, which prepare raw text for pre-training."""

from typing import Annotated

from typer import Argument, Context, Option

import spanloom
from spanloom.cli.jobs import print_submitted_jobs
from spanloom.cli.options import AsJson, DryRun, Encoding, api_keywords
from spanloom.cli.output import format_table, print_json
from spanloom.cli.terminal import terminal
from spanloom.errors import InputError

Files = Annotated[list[str], Argument(metavar="FILE", help="The raw text: files, folders, globs or URLs.")]
Out = Annotated[str, Option(metavar="DIR", help="A new folder, or a URL, to write to.")]
Field = Annotated[str, Option(metavar="NAME", help="The JSON field or table column that holds the text.")]
NormalizerSteps = Annotated[
    str | None, Option(metavar="STEPS", help="Text cleanup: arabic, english, or a list: arabic,no-diacritics,alef.")
]
SkipBroken = Annotated[bool, Option("--skip-broken", help="Skip unreadable records instead of stopping.")]


def tokenizer(
    context: Context,
    files: Files,
    out: Out,
    kind: Annotated[
        str, Option(metavar="unigram|wordpiece", help="unigram for an encoder-decoder, wordpiece for an encoder.")
    ] = "unigram",
    size: Annotated[int, Option(metavar="N", help="The vocabulary size. Unigram adds 100 sentinel tokens.")] = 32_000,
    sample_mb: Annotated[float, Option(metavar="MB", help="Train on a sample of at most this much text.")] = 100,
    seed: Annotated[int, Option(metavar="N", help="The random seed for drawing the sample.")] = 0,
    lowercase: Annotated[bool, Option("--lowercase", help="Make the tokenizer lowercase its input.")] = False,
    strip_accents: Annotated[bool, Option("--strip-accents", help="Remove combining marks (wordpiece only).")] = False,
    normalizer: NormalizerSteps = None,
    field: Field = "text",
    encoding: Encoding = None,
    skip_broken: SkipBroken = False,
    as_json: AsJson = False,
) -> None:
    """Train a tokenizer on raw text."""
    result = spanloom.train_tokenizer(**api_keywords(context), progress=terminal)
    if as_json:
        return print_json(result)
    print(f"The {kind} vocabulary of {result['size']:,} tokens is in {result['folder']}")
    if quality := result["held_out"]:
        summary = f"{quality['tokens_per_word']:.2f} tokens per word, {quality['unknown_percent']:.3f}% unknown"
        if kind == "unigram":
            summary += f", {quality['byte_percent']:.3f}% single bytes"
        print(f"On held-out text: {summary}")


def corpus(
    context: Context,
    files: Files,
    tokenizer: Annotated[str, Option(metavar="NAME", help="A model or run, or a tokenizer's folder or file.")],
    out: Out,
    field: Field = "text",
    documents: Annotated[
        str, Option(metavar="line|paragraph|file", help="What counts as one document in plain text.")
    ] = "line",
    normalizer: NormalizerSteps = None,
    validation: Annotated[list[str] | None, Option(metavar="FILE...", help="Hold these out for validation.")] = None,
    held_out: Annotated[
        float | None, Option(metavar="FRACTION", help="Or hold out this fraction. Default: 0.05, up to about 10 MB.")
    ] = None,
    shard: Annotated[
        str | None, Option(metavar="I/N", help="Build only part I (from 0) of N, e.g. one per machine.")
    ] = None,
    workers: Annotated[int | None, Option(metavar="N", help="The number of CPU cores to use. Default: all.")] = None,
    keep_duplicates: Annotated[bool, Option("--keep-duplicates", help="Don't drop repeated documents.")] = False,
    encoding: Encoding = None,
    skip_broken: SkipBroken = False,
    to: Annotated[str | None, Option(metavar="CLUSTER.yaml", help="Build it on this cluster, as a job array.")] = None,
    parts: Annotated[int, Option(metavar="N", help="With --to, the number of jobs in the array.")] = 1,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Tokenize raw text into a corpus for pre-training. Repeat the command to resume an interrupted build."""
    if to:
        from spanloom.launch.submission import submit_corpus

        return print_submitted_jobs(as_json, [submit_corpus(**api_keywords(context))])
    if parts != 1 or dry_run:
        raise InputError("--parts and --dry-run require --to.")
    result = spanloom.build_corpus(**api_keywords(context, "to", "parts", "dry_run"), progress=terminal)
    if as_json:
        print_json(result)
    elif "counts" not in result:
        print(f"This part is done. {result['missing']:,} of {result['shards']:,} shards are still missing.")
    else:
        rows = [[name.replace("_", " "), f"{count:,}"] for name, count in sorted(result["counts"].items())]
        print(f"{format_table(rows, '<>')}\n\nThe corpus is in {result['folder']}")


def repeat_validation_flag(arguments: list[str]) -> list[str]:
    """Rewrite `corpus --validation a b` as `corpus --validation a --validation b`.

    The shell expands `--validation dev-*` to several words, and all but the first would be parsed as training files.
    """
    rewritten: list[str] = []
    in_validation_list = False
    for word in arguments:
        if word.startswith("-"):
            in_validation_list = arguments[0] == "corpus" and word.partition("=")[0] == "--validation"
        elif in_validation_list and rewritten[-1] != "--validation":
            rewritten.append("--validation")
        rewritten.append(word)
    return rewritten
