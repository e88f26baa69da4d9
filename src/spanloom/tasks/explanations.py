"""Text conventions of two T5 tasks: a label followed by explanations (WT5), and matching a referent (WSC)."""

from collections.abc import Sequence

SEPARATOR = " explanation: "  # as in WT5 (Narang et al., 2020)

# The words that T5 ignores when it scores WSC.
_DETERMINERS = frozenset(
    "a an few her his each every many much my our some that the their these this those which whose your".split()  # noqa: SIM905
)


def join_explanations(label: str, explanations: Sequence[str]) -> str:
    return SEPARATOR.join([label, *explanations])


def split_explanations(text: str) -> tuple[str, list[str]]:
    label, *explanations = text.split(SEPARATOR)
    return label, explanations


def matches_referent(output: str, candidate: str) -> bool | None:
    """Return whether either phrase contains all the words of the other, or None if `output` has no content words."""
    output_words, candidate_words = (set(text.lower().split()) - _DETERMINERS for text in (output, candidate))
    if not output_words:
        return None
    possessives_agree = ("'" in output) == ("'" in candidate)  # "Bob's hat" does not refer to "Bob".
    return possessives_agree and (output_words <= candidate_words or candidate_words <= output_words)
