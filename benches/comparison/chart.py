"""Bar charts as SVG, in colours that stand out from a light page and from a dark one."""

from collections.abc import Iterator, Sequence
from html import escape

from .results import Sample, is_ours
from .words import quantity, title

OURS, THEIRS, INK = "#e8710a", "#8b949e", "#77808a"
COLUMNS = 3
PANEL_WIDTH, NAME_WIDTH, BAR_WIDTH = 290, 72, 135
ROW_HEIGHT = 19


def bars(panels: Sequence[tuple[str, Sequence[Sample]]]) -> str:
    """A panel for each contest, the best first. A line spans the lowest and the highest round."""
    shapes, top = [], 0
    columns = 2 if len(panels) == 4 else COLUMNS
    for first in range(0, len(panels), columns):
        row = panels[first : first + columns]
        for column, (name, samples) in enumerate(row):
            place = f"translate({column * PANEL_WIDTH} {top})"
            shapes += [f'<g transform="{place}">', *_panel(name, samples), "</g>"]
        top += (max(len(samples) for _, samples in row) + 2) * ROW_HEIGHT
    size = f'width="{columns * PANEL_WIDTH}" height="{top}"'
    box = f'viewBox="0 0 {columns * PANEL_WIDTH} {top}"'
    style = f'font-family="system-ui, sans-serif" font-size="12" fill="{INK}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {box} {style}>'
    return "\n".join([head, *shapes, "</svg>\n"])


def _panel(name: str, samples: Sequence[Sample]) -> Iterator[str]:
    sense = "" if samples[0].figure == "rate" else " (less is better)"
    yield f'<text y="15"><tspan font-weight="700">{escape(name)}</tspan>{sense}</text>'
    scale = BAR_WIDTH / max(sample.high for sample in samples)
    for nth, sample in enumerate(sorted(samples, key=lambda sample: -sample.merit), 1):
        y = nth * ROW_HEIGHT + 5
        low, end, high = (scale * it for it in (sample.low, sample.median, sample.high))
        colour = OURS if is_ours(sample.broker) else THEIRS
        yield f'<text y="{y + 11}">{escape(title(sample.broker))}</text>'
        bar = f'x="{NAME_WIDTH}" y="{y}" width="{max(1, end):.1f}" height="14"'
        yield f'<rect {bar} fill="{colour}" opacity=".7"/>'
        if low < high:
            line = f"M{NAME_WIDTH + low:.1f} {y + 3}v8m0 -4h{high - low:.1f}m0 -4v8"
            yield f'<path d="{line}" stroke="{colour}" stroke-width="1.5"/>'
        figure = quantity(sample.figure, sample.median)
        yield f'<text x="{NAME_WIDTH + high + 6:.0f}" y="{y + 11}">{figure}</text>'
