"""Computes the geometry of charts. The page draws them as SVG, so that the browser renders text in any script."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from spanloom.units import format_count

WIDTH, HEIGHT = 440, 250  # of the image, in pixels
# The edges of the plot area.
LEFT = 54
RIGHT = 424
TOP = 12
BOTTOM = 208
_TARGET_TICKS = 5
Ticks = list[tuple[float, str]]  # each tick's pixel position and label
Axis = tuple[Callable[[float], float], Ticks]  # The function maps a value to its pixel position.


class Series(NamedTuple):
    name: str
    x: Sequence[float]
    y: Sequence[float]
    low: Sequence[float] = ()
    high: Sequence[float] = ()
    has_dots: bool = False  # With dots, `low` and `high` are drawn as error bars; without, as a shaded band.


class Chart(NamedTuple):
    """A chart in pixel coordinates, as the `figure` macro in templates/parts.html draws it."""

    title: str
    x_label: str
    x_ticks: Ticks
    y_ticks: Ticks
    series: list[dict[str, Any]]
    selected_x: float | None  # where to mark the selected checkpoint


def make_chart(
    title: str, x_label: str, all_series: Sequence[Series], selected: float | None = None, allow_log_x: bool = False
) -> Chart:
    all_x = [x for series in all_series for x in series.x]
    all_y = [y for series in all_series for y in (*series.y, *series.low, *series.high)]
    make_x_axis = _log_axis if allow_log_x and 0 < 8 * min(all_x) <= max(all_x) else _linear_axis
    x_pixel, x_ticks = make_x_axis(min(all_x), max(all_x), LEFT, RIGHT)
    y_pixel, y_ticks = _linear_axis(min(all_y), max(all_y), BOTTOM, TOP)

    def svg_points(xs: Sequence[float], ys: Sequence[float]) -> str:
        return " ".join(f"{x_pixel(x)},{y_pixel(y)}" for x, y in zip(xs, ys, strict=True))

    shapes = []
    for name, xs, ys, lows, highs, has_dots in all_series:
        band = svg_points([*xs, *xs[::-1]], [*lows, *highs[::-1]]) if lows and not has_dots else ""
        dots = [
            (x_pixel(x), y_pixel(y), y_pixel(low), y_pixel(high), f"{name}: {y:.4g} at {format_count(x)}")
            for x, y, low, high in zip(xs, ys, lows or ys, highs or ys, strict=True)
        ]
        shapes.append({"name": name, "line": svg_points(xs, ys), "band": band, "dots": dots if has_dots else []})
    return Chart(title, x_label, x_ticks, y_ticks, shapes, None if selected is None else x_pixel(selected))


def _linear_axis(low: float, high: float, start_pixel: float, end_pixel: float) -> Axis:
    """Pad the range a little, and put ticks at the multiples of 1, 2 or 5 times a power of ten."""
    span = high - low if high - low > 1e-9 * abs(high) else 0
    margin = 0.05 * span or 0.1 * abs(high) or 1
    low, high = low - margin, high + margin

    def to_pixel(value: float) -> float:
        return round(start_pixel + (end_pixel - start_pixel) * (value - low) / (high - low), 1)

    power = 10 ** math.floor(math.log10((high - low) / _TARGET_TICKS))
    step = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= _TARGET_TICKS + 1)
    ticks = [step * i for i in range(math.ceil(low / step), math.floor(high / step) + 1)]
    abbreviate = step >= max(500, high / 100)  # Labels such as 60.5M must still tell the ticks apart.
    return to_pixel, [(to_pixel(tick), format_count(tick) if abbreviate else f"{tick:,.6g}") for tick in ticks]


def _log_axis(low: float, high: float, start_pixel: float, end_pixel: float) -> Axis:
    log_to_pixel, _ = _linear_axis(math.log10(low), math.log10(high), start_pixel, end_pixel)
    exponents = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    factors = (1, 2, 5) if len(exponents) < 5 else (1,)
    values = [factor * 10.0**exponent for exponent in exponents for factor in factors]
    ticks = [(log_to_pixel(math.log10(value)), format_count(value)) for value in values]
    return lambda x: log_to_pixel(math.log10(x)), [tick for tick in ticks if start_pixel <= tick[0] <= end_pixel]
