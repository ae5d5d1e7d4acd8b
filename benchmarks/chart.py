"""A bar chart of time ratios, as SVG."""

COLOURS = ("#0b6bcb", "#8a8f98", "#b3b8c0", "#d5d8dd")
LEFT, SCALE, LONGEST, BAR = 150, 110, 4.0, 16


def draw(results):
    """`results` maps workloads to {variant: ratio}. Bars start at 1x, so their length is the overhead."""
    shapes, y = ['<text x="10" y="22" font-weight="bold">Time relative to plain torch, on one CPU thread</text>'], 36
    for workload, ratios in results.items():
        shapes.append(f'<text x="10" y="{y + 14}" font-weight="bold">{workload}</text>')
        y += 22
        for colour, (variant, ratio) in zip(COLOURS, ratios.items()):
            width = max(1.5, (min(ratio, LONGEST + 1) - 1) * SCALE)
            label = f"{ratio:.2f}x" + (" (bar cut)" if ratio > LONGEST + 1 else "")
            shapes.append(f'<text x="{LEFT - 8}" y="{y + 11}" text-anchor="end">{variant}</text>')
            shapes.append(f'<rect x="{LEFT}" y="{y}" width="{width:.1f}" height="{BAR - 3}" fill="{colour}"/>')
            shapes.append(f'<text x="{LEFT + width + 6:.1f}" y="{y + 11}">{label}</text>')
            y += BAR
        y += 6
    size = f'width="{LEFT + LONGEST * SCALE + 120:.0f}" height="{y + 4}"'
    header = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([header, f'<rect {size} fill="white"/>', *shapes, "</svg>", ""])
