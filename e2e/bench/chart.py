"""Times as an SVG of grouped bars on a logarithmic axis."""

import math
from collections.abc import Mapping, Sequence
from html import escape

# Mid tones on no background, which show on light and dark pages alike. The colours also differ for the colour-blind.
INK = "#768390"
COLOURS = ("#2f81f7", "#d99a1b", "#9aa4af")

WIDTH = 820
PLOT_LEFT = 200
# Leaves room for the longest bar's label.
PLOT_RIGHT = WIDTH - 70
PLOT_TOP = 40
BAR_PITCH = 13
GROUP_GAP = 12
AXIS_HEIGHT = 44
LEGEND_PITCH = 110


def bars(seconds: Mapping[str, Mapping[str, float]], engines: Sequence[str]) -> str:
    """Draws the chart, and returns it as SVG. `seconds[query][engine]` is the time of one bar."""
    times = [group[engine] for group in seconds.values() for engine in engines]
    # The axis starts well below the least time, so that every bar has a length.
    low, high = math.floor(math.log10(min(times) / 1.5)), math.log10(max(times))

    def x_of(time: float) -> float:
        return PLOT_LEFT + (PLOT_RIGHT - PLOT_LEFT) * (math.log10(time) - low) / (high - low)

    group_pitch = len(engines) * BAR_PITCH + GROUP_GAP
    bottom = PLOT_TOP + len(seconds) * group_pitch
    parts = []
    for number, engine in enumerate(engines):
        x = PLOT_LEFT + number * LEGEND_PITCH
        parts += [_bar(x, 14, BAR_PITCH, COLOURS[number]), _text(x + BAR_PITCH + 6, 24, engine)]
    for power in range(low, math.floor(high) + 1):
        tick = x_of(10**power)
        parts.append(f'<path d="M{tick:.1f} {PLOT_TOP}V{bottom}" stroke="{INK}" stroke-opacity="0.3"/>')
        parts.append(_text(tick, bottom + 16, _duration(10**power), anchor="middle"))
    for row, (title, group) in enumerate(seconds.items()):
        top = PLOT_TOP + row * group_pitch
        parts.append(_text(PLOT_LEFT - 10, top + group_pitch / 2 + 4, title, anchor="end"))
        for number, engine in enumerate(engines):
            y, end = top + GROUP_GAP / 2 + number * BAR_PITCH, x_of(group[engine])
            parts.append(_bar(PLOT_LEFT, y, end - PLOT_LEFT, COLOURS[number]))
            parts.append(_text(end + 5, y + 9.5, _duration(group[engine]), size=11))
    caption = "Median time on a logarithmic scale; shorter is better"
    parts.append(_text((PLOT_LEFT + PLOT_RIGHT) / 2, bottom + 36, caption, anchor="middle"))

    height = bottom + AXIS_HEIGHT
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" '
        f'role="img" font-family="system-ui, sans-serif" fill="{INK}">'
    )
    return "\n".join([opening, f"<title>Query times of {escape(', '.join(engines))}</title>", *parts, "</svg>\n"])


def _bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{BAR_PITCH - 2}" rx="1.5" fill="{colour}"/>'


def _text(x: float, y: float, content: str, anchor: str = "start", size: int = 13) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" font-size="{size}" text-anchor="{anchor}">{escape(content)}</text>'


def _duration(seconds: float) -> str:
    rounded = float(f"{seconds:.3g}")
    return f"{rounded:g} s" if rounded >= 1 else f"{rounded * 1_000:g} ms"
