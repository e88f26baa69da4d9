"""Chooses the columns that a model reads, once the target is known."""

from spanloom.errors import InputError
from spanloom.tasks.column_kinds import Kind
from spanloom.tasks.columns import BRACES_IN_NAME, Column

_MIN_BOILERPLATE = 20  # characters with which every cell begins, as in a licence's attribution


def choose_inputs(columns: list[Column], target: Column, per_word: bool) -> list[Column]:
    if target.kind is Kind.SPANS and (texts := [column for column in columns if not column.is_list and column.counts]):
        return [max(texts, key=lambda column: (column.name.rpartition(".")[2].casefold() == "text", column.mean_words))]
    words = [column for column in columns if column.kind is Kind.WORDS]
    if per_word and words:
        return [column for column in words if column.name == target.partner] or words[:1]
    texts = [column for column in columns if column.kind in (Kind.TEXT, Kind.WORDS) and len(column.counts) > 1]
    texts = [column for column in texts if not _gives_away(column, target)] or texts
    texts = [column for column in texts if not _is_by_product(column, texts)] or texts
    texts = [column for column in texts if column.mean_words >= 2 or "text" in column.meanings] or texts
    if target.kind is Kind.ANSWER and (passages := [column for column in texts if column.name == target.partner]):
        questions = [column for column in texts if column not in passages and "title" not in column.name.lower()]
        return questions + passages
    if texts and not per_word:
        return [column for column in columns if column in texts or _is_term_in(column, texts[0], target)]
    # Short texts that keep recurring look like classes, and product names may look like codes.
    with_letters = [column for column in columns if any(map(str.isalpha, "".join(list(column.counts)[:100])))]
    usable = texts or [column for column in with_letters if "identifier" not in column.meanings]
    if not usable:
        problems = [f" {c.name!r}: {BRACES_IN_NAME}." for c in columns if c.reading.reason == BRACES_IN_NAME]
        raise InputError(f"No column looks like an input. Name one with --input.{''.join(problems[:3])}")
    return [max(usable, key=lambda column: column.mean_words)]


def _gives_away(column: Column, target: Column) -> bool:
    """Return whether a column explains the target, or holds it or another answer. None is there when predicting."""
    if column.meanings & {"explanation", "label"} or (target.kind is Kind.ANSWER and "output" in column.meanings):
        return True
    return target.kind is Kind.TEXT and target.mean_words > 6 and _share_found(target, column) > 0.9


def _is_by_product(column: Column, texts: list[Column]) -> bool:
    """Return whether a column is made from another, as `sentence_parse` is from `sentence`, or is boilerplate."""
    is_derived = any(column.name.startswith(f"{other.name}_") for other in texts)
    beginnings = {value[:_MIN_BOILERPLATE] for value in column.counts}
    return is_derived or (len(beginnings) == 1 and "text" not in column.meanings)


def _is_term_in(column: Column, text: Column, target: Column) -> bool:
    """Return whether a column picks out the word of the text that the target is about, such as an aspect."""
    is_short = column.kind in (Kind.TEXT, Kind.CLASS) and len(column.counts) > 12 and not _gives_away(column, target)
    return is_short and not column.meanings & {"metadata", "class"} and _share_found(column, text) > 0.5


def _share_found(part: Column, whole: Column) -> float:
    pairs = [(cell, text) for cell, text in zip(part.cells, whole.cells, strict=True) if cell]
    return sum(str(cell).casefold() in str(text).casefold() for cell, text in pairs) / max(1, len(pairs))
