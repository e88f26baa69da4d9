"""The names of a task's splits. Each of its `test_sets` is one more split, named `test-NAME`."""

import re
from collections.abc import Collection, Iterable

SPLITS = ("train", "validation", "test")
TEST_SET_NAME = re.compile(r"[^\W_][\w-]{0,59}")


def split_of_test_set(name: str) -> str:
    return f"test-{name}"


def split_role(split: str) -> str:
    """Return "test" for a named test set, and any other split's own name."""
    return split.partition("-")[0]


def matching_splits(available: Iterable[str], wanted: Collection[str]) -> list[str]:
    """Return the `available` splits that are wanted by name or by role, so that "test" stands for all test sets."""
    return [split for split in available if split in wanted or split_role(split) in wanted]
