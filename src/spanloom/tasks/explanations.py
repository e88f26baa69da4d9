"""How a label and its explanations stand in one text, and when a noun phrase names a candidate."""

from collections.abc import Sequence

SEPARATOR = " explanation: "  # as in WT5 (Narang et al., 2020)

# The words that T5's scoring of WSC passes over.
_DETERMINERS = frozenset(
    "a an few her his each every many much my our some that the their these this those which whose your".split()  # noqa: SIM905
)


def with_explanation(label: str, explanations: Sequence[str]) -> str:
    return SEPARATOR.join([label, *explanations])


def label_and_explanations(text: str) -> tuple[str, list[str]]:
    label, *explanations = text.split(SEPARATOR)
    return label, explanations


def names_candidate(output: str, candidate: str) -> bool | None:
    """Whether the words of one are all in the other; but "Bob's hat" is not "Bob". None if the output says nothing."""
    first, second = (set(text.lower().split()) - _DETERMINERS for text in (output, candidate))
    if not first:
        return None
    return ("'" in output) == ("'" in candidate) and (first <= second or second <= first)
