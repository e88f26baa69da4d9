"""The commands that turn raw text into a vocabulary and a corpus."""

from typing import Annotated

import typer

from spanloom.cli.launching import DryRun, print_submitted
from spanloom.cli.output import AsJson, print_json, print_table
from spanloom.cli.terminal import terminal
from spanloom.errors import InputError

Files = Annotated[list[str], typer.Argument(metavar="FILE...", help="Files, folders, globs or URLs.")]
Out = Annotated[str, typer.Option(metavar="DIR", help="A new folder.")]
Field = Annotated[str, typer.Option(metavar="NAME", help="Of the text, in JSON and in tables.")]
Encoding = Annotated[str | None, typer.Option(metavar="NAME", help="Of the files, if it can't be told.")]
Steps = Annotated[
    str | None, typer.Option(metavar="NAME", help="arabic, english, or steps, as in arabic,no-diacritics,alef.")
]
SkipBroken = Annotated[bool, typer.Option("--skip-broken", help="Leave out records that can't be read.")]


def tokenizer(
    files: Files,
    out: Out,
    kind: Annotated[str, typer.Option(metavar="unigram|wordpiece", help="T5's, or BERT's.")] = "unigram",
    size: Annotated[int, typer.Option(metavar="N", help="Pieces. A unigram one has 100 sentinels on top.")] = 32_000,
    sample_mb: Annotated[float, typer.Option(metavar="MB", help="The most text to train on.")] = 100,
    seed: Annotated[int, typer.Option(metavar="N", help="Of the sample.")] = 0,
    lowercase: Annotated[bool, typer.Option("--lowercase", help="Fold case.")] = False,
    strip_accents: Annotated[bool, typer.Option("--strip-accents", help="Drop combining marks (wordpiece).")] = False,
    normalizer: Steps = None,
    field: Field = "text",
    encoding: Encoding = None,
    skip_broken: SkipBroken = False,
    as_json: AsJson = False,
) -> None:
    """Train a vocabulary on raw text."""
    from spanloom.api.prepare import train_tokenizer

    result = train_tokenizer(
        files,
        out=out,
        kind=kind,
        size=size,
        sample_mb=sample_mb,
        seed=seed,
        lowercase=lowercase,
        strip_accents=strip_accents,
        normalizer=normalizer,
        field=field,
        encoding=encoding,
        skip_broken=skip_broken,
        progress=terminal,
    )
    if as_json:
        return print_json(result)
    print(f"The {kind} vocabulary of {result['size']:,} tokens is in {result['folder']}")
    if own := result["held_out"]:
        print(
            f"On held-out text: {own['tokens_per_word']:.2f} tokens a word, {own['unknown_percent']:.3f}% unknown"
            + f", {own['byte_percent']:.3f}% single bytes" * (kind == "unigram")
        )


def corpus(
    files: Files,
    tokenizer: Annotated[str, typer.Option(metavar="T", help="A model, a tokenizer's folder, or its file.")],
    out: Out,
    field: Field = "text",
    documents: Annotated[
        str, typer.Option(metavar="line|paragraph|file", help="In plain text; paragraphs end at blank lines.")
    ] = "line",
    normalizer: Steps = None,
    validation: Annotated[
        list[str] | None, typer.Option(metavar="FILE...", help="Hold these out, and no share.")
    ] = None,
    held_out: Annotated[
        float | None, typer.Option(metavar="SHARE", help="Default: 0.05, or less for about 10 MB.")
    ] = None,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Do part I, from 0, of N machines' work.")] = None,
    workers: Annotated[int | None, typer.Option(metavar="N", help="Default: every core.")] = None,
    keep_duplicates: Annotated[bool, typer.Option("--keep-duplicates", help="Keep a document that recurs.")] = False,
    encoding: Encoding = None,
    skip_broken: SkipBroken = False,
    to: Annotated[str | None, typer.Option(metavar="CLUSTER.yaml", help="Make it there, as an array of jobs.")] = None,
    parts: Annotated[int, typer.Option(metavar="N", help="The jobs of that array.")] = 1,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Tokenize raw text once, for pre-training. The same command resumes."""
    if to:
        from spanloom.launch.submitting import submit_corpus

        if shard:
            raise InputError("With --to, each job gets its --shard. Say how many with --parts.")
        options: dict[str, object] = {
            "field": field,
            "documents": documents,
            "normalizer": normalizer,
            "held-out": held_out,
        }
        options |= {"workers": workers, "encoding": encoding}
        flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
        flags += ["--keep-duplicates"] * keep_duplicates + ["--skip-broken"] * skip_broken
        record = submit_corpus(files, validation or [], tokenizer, flags, to=to, out=out, parts=parts, dry_run=dry_run)
        return print_json({"jobs": [record]}) if as_json else print_submitted([record])
    if parts != 1 or dry_run:
        raise InputError("--parts and --dry-run go with --to.")
    from spanloom.api.prepare import build_corpus

    result = build_corpus(
        files,
        tokenizer=tokenizer,
        out=out,
        field=field,
        documents=documents,
        normalizer=normalizer,
        encoding=encoding,
        validation=validation or (),
        held_out=held_out,
        shard=shard,
        workers=workers,
        skip_broken=skip_broken,
        keep_duplicates=keep_duplicates,
        progress=terminal,
    )
    if as_json:
        print_json(result)
    elif "counts" not in result:
        print(f"Nothing is left of this part. {result['missing']:,} of {result['shards']:,} shards are to come.")
    else:
        print_table([[name.replace("_", " "), f"{count:,}"] for name, count in sorted(result["counts"].items())], "<>")
        print(f"\nThe corpus is in {result['folder']}")


def with_each_validation_file_named(arguments: list[str]) -> list[str]:
    """The shell makes `--validation dev-*` several words, and all but the first would be taken for training files."""
    result, is_listing = list[str](), False
    for word in arguments:
        if word.startswith("-"):
            is_listing = arguments[0] == "corpus" and word.partition("=")[0] == "--validation"
        elif is_listing and result[-1] != "--validation":
            result.append("--validation")
        result.append(word)
    return result
