"""The curves that `plot` draws."""

import itertools
import math
import os
import shutil
import sys

import click
import plotext

from offsite.operations.metrics.comparison import Comparison, Metric
from offsite.operations.metrics.numbers import number_text
from offsite.shared.text import plain

from .comparison import setting_text
from .console import Cell, print_table, styled

POINTS = 400
COLOURS = {"bright_blue": 12, "yellow": 3, "green": 2, "bright_red": 9, "bright_magenta": 13, "cyan": 6}
SIGNS = "*o+x#@%&=~"  # which tell curves apart where there is no colour, or not enough colours


def print_curves(comparison: Comparison, metric: Metric) -> None:
    """A legend follows the picture, so that it hides no curve and has room for the settings."""
    axis, curves = comparison.curves(metric)
    runs = [(run, points) for run, points in zip(comparison.runs, curves, strict=True) if points]
    has_colour = sys.stdout.isatty() and styled("x", "red") != "x"
    signs = ["braille", *SIGNS] if has_colour or len(runs) == 1 else SIGNS
    looks = itertools.product(signs, COLOURS) if has_colour else zip(signs, itertools.cycle(COLOURS))
    size = shutil.get_terminal_size((100, 30)) if sys.stdout.isatty() else os.terminal_size((100, 30))
    plotext.terminal.limit(False, False)
    figure = plotext.figure
    figure.clear()
    figure.theme("simple")
    figure.plot_size(max(30, min(size.columns, 160)), max(10, min(22, size.lines - 4 - min(len(runs), 8))))
    figure.title(plain(metric.name))
    figure.label(axis)
    legend: list[list[Cell]] = []
    for (run, points), (sign, colour) in zip(runs, itertools.cycle(looks), strict=False):
        # A reading that is not finite leaves a gap.
        for is_finite, stretch in itertools.groupby(points, lambda point: math.isfinite(point[1])):
            if is_finite:
                places, values = map(list, zip(*map(_in_reach, stretch), strict=True))
                figure.draw(figure.signal(places, values, marker=plotext.marker(sign, COLOURS[colour])).lines())
        odd = next((point for point in points if not math.isfinite(point[1])), None)
        remark = f"{number_text(odd[1])} first at {axis} {odd[0]:.10g}" if odd else ""
        settings = [setting_text(run.settings.get(key)) for key in comparison.keys]
        sample = ("⠒" if sign == "braille" else sign) * 3
        legend.append([(sample, colour), run.name, number_text(points[-1][1]), *settings, remark])
    finite = [_in_reach(point) for _, points in runs for point in points if math.isfinite(point[1])]
    if finite:
        for side, along in zip("xy", zip(*finite, strict=True), strict=True):
            marks = _round_numbers(min(along), max(along))
            if min(along) < max(along):
                figure.ruler(side).lim(min(along), max(along))
            figure.ruler(side).ticks(marks, [f"{mark:.10g}" for mark in marks])
        click.echo("\n".join(line.rstrip() for line in figure.build().string(not has_colour).splitlines()))
    print_table(["", "RUN", metric.name, *comparison.keys, ""], legend)


def _in_reach(point: tuple[float, float]) -> tuple[float, float]:
    """plotext's arithmetic overflows near the largest float, which a diverging loss can come to."""
    return point[0], max(-1e300, min(point[1], 1e300))


def _round_numbers(low: float, high: float) -> list[float]:
    """plotext would mark steps such as 166.7."""
    rough = high / 6 - low / 6
    if rough <= abs(high) * 1e-9 + 1e-300:
        return [low]
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(unit * times for times in (1, 2, 5, 10) if unit * times >= rough)
    return [gap * count for count in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
