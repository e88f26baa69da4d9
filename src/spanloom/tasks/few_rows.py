"""Says how many rows count as few for a classifier. A run's defaults and `init` both ask."""

_MAX_ROWS = 1000
_MAX_ROWS_PER_CLASS = 64


def are_few(rows: int, classes: int) -> bool:
    return rows <= max(_MAX_ROWS, _MAX_ROWS_PER_CLASS * classes)
