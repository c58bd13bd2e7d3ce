"""A bar chart of tokens a second, as SVG."""

from pathlib import Path

COLOURS = {"reasoning_core": "#1f6feb", "llama.cpp": "#d1893b", "OpenVINO": "#8c959f"}
WIDTH, LEFT, LONGEST, BAR = 740, 210, 470, 15


def write_chart(path: Path, speeds: dict[str, dict[str, float]]) -> None:
    """`speeds` is [workload][engine]."""
    scale = LONGEST / max(speed for row in speeds.values() for speed in row.values())
    shapes = [f'<text x="{LEFT - 10}" y="22" text-anchor="end">tokens a second</text>']
    for place, (engine, colour) in enumerate(COLOURS.items()):
        x = LEFT + 140 * place
        shapes.append(f'<rect x="{x}" y="11" width="13" height="13" fill="{colour}"/>')
        shapes.append(f'<text x="{x + 18}" y="22">{engine}</text>')
    y = 42
    for workload, row in speeds.items():
        middle = y + BAR * len(row) // 2 + 4
        shapes.append(f'<text x="{LEFT - 10}" y="{middle}" text-anchor="end">{workload}</text>')
        for engine, speed in row.items():
            size = f'width="{speed * scale:.0f}" height="{BAR - 2}"'
            shapes.append(f'<rect x="{LEFT}" y="{y}" {size} fill="{COLOURS[engine]}"/>')
            shapes.append(
                f'<text x="{LEFT + speed * scale + 5:.0f}" y="{y + 11}">{speed:.0f}</text>'
            )
            y += BAR
        y += BAR
    path.write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" '
        'font-family="sans-serif" font-size="12">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(shapes) + "\n</svg>\n"
    )
