"""Draws speed ratios as an SVG bar chart that names this machine."""

import os
import platform
import re
from html import escape
from pathlib import Path

WIDTH, LABELS, ROW, TOP = 760, 300, 26, 62


def hardware() -> str:
    info = Path("/proc/cpuinfo").read_text()
    name = re.search(r"^model name\s*: (.*)", info, re.MULTILINE)
    vectors = " with AVX-512" if " avx512f" in info else " with AVX2" if " avx2" in info else ""
    cores = len(os.sched_getaffinity(0))
    return f"{name[1].strip() if name else platform.machine()}{vectors}, {cores} cores"


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def draw(ratios: dict[str, float]) -> str:
    height = TOP + ROW * len(ratios) + 26
    unit = (WIDTH - LABELS - 60) / max(1, *ratios.values())
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        'font-family="sans-serif" font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        text(12, 24, "shardlib's speed, as a multiple of its peer's", 'font-weight="bold"'),
        text(12, 44, f"2 ranks of one thread. {hardware()}. No GPU.", 'fill="#666"'),
    ]
    for row, (title, ratio) in enumerate(ratios.items()):
        y = TOP + ROW * row
        parts += [
            text(LABELS - 8, y + 14, title, 'text-anchor="end"'),
            f'<rect x="{LABELS}" y="{y}" width="{unit * ratio:.1f}" height="19" fill="#3b75af"/>',
            text(LABELS + unit * max(ratio, 1) + 6, y + 14, f"{ratio:.1f}\N{MULTIPLICATION SIGN}"),
        ]
    level = LABELS + unit
    parts += [
        f'<path d="M{level:.1f} {TOP - 4}V{height - 24}" stroke="#222" stroke-dasharray="3 3"/>',
        text(level, height - 10, "the peer", 'text-anchor="middle" fill="#666"'),
    ]
    return "\n".join([*parts, "</svg>\n"])
