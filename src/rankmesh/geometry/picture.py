"""An SVG picture of a layout over nodes.

There is one *panel* per axis. Every panel shows the same nodes, each a box with one *cell* per
rank, and colours the cells by their group along its axis. Nobody can tell a hundred colours apart,
so only the first few groups get a strong colour of their own; the rest repeat them as tints.
"""

from dataclasses import dataclass
from html import escape
from typing import SupportsIndex

from rankmesh.geometry import _checks
from rankmesh.geometry.layout import Layout

# These bound the picture's size, and the time to draw it, whatever the layout.
_MAX_RANKS = 512
_MAX_PANELS = 8
_MAX_NAME = 24

# (strong, tint). White text is legible on the first, dark text on the second.
_COLOURS = (
    ("#1f63b5", "#d5e4f7"),
    ("#c75300", "#fce1cb"),
    ("#1d7f45", "#d2eddb"),
    ("#b5236d", "#f8d8e8"),
    ("#0b7c8c", "#cdedf1"),
    ("#8a6d00", "#f4ecc2"),
    ("#6a43b8", "#e3daf6"),
    ("#4d5560", "#e1e4e8"),
)
_INK, _MUTED, _FRAME, _ALERT = "#1f2328", "#59636e", "#9aa4af", "#b3261e"

# Lengths in pixels.
_CELL_WIDTH, _CELL_HEIGHT = 26, 16
_PADDING, _NODE_GAP, _PANEL_GAP, _MARGIN = 2, 3, 18, 16
_GUTTER, _HEADING, _LINE, _PAGE_WIDTH = 58, 56, 17, 1280
_CHARACTER = 0.62  # A generous average width of a character, as a share of the font size.


@dataclass(frozen=True)
class _Nodes:
    """Where the nodes and their cells lie within a panel."""

    ranks: int
    per_node: int

    @property
    def count(self) -> int:
        return _ceil_div(self.ranks, self.per_node)

    @property
    def columns(self) -> int:
        """Cells across one node. A large node wraps at a power of two, so that groups line up."""
        cells = min(self.per_node, self.ranks)
        if cells <= 16:
            return cells
        return 8 if cells % 16 == 8 else 16

    @property
    def per_row(self) -> int:
        """Nodes side by side. Small nodes share a row once there are too many for a column."""
        return _ceil_div(self.count, 64)

    @property
    def box(self) -> tuple[int, int]:
        rows = _ceil_div(min(self.per_node, self.ranks), self.columns)
        return self.columns * _CELL_WIDTH + 2 * _PADDING, rows * _CELL_HEIGHT + 2 * _PADDING

    @property
    def extent(self) -> tuple[int, int]:
        width, height = self.box
        rows = _ceil_div(self.count, self.per_row)
        return self.per_row * (width + _NODE_GAP), rows * (height + _NODE_GAP)

    def node_at(self, node: int) -> tuple[int, int]:
        width, height = self.box
        row, column = divmod(node, self.per_row)
        return column * (width + _NODE_GAP), row * (height + _NODE_GAP)

    def cell_at(self, rank: int) -> tuple[int, int]:
        x, y = self.node_at(rank // self.per_node)
        row, column = divmod(rank % self.per_node, self.columns)
        return x + _PADDING + column * _CELL_WIDTH, y + _PADDING + row * _CELL_HEIGHT


def layout_svg(layout: Layout, devices_per_node: SupportsIndex = 8) -> str:
    """An SVG document that shows the nodes, their ranks, and the groups of each axis.

    It draws at most the first 512 ranks and 8 axes, and says so if it leaves any out.
    """
    if not isinstance(layout, Layout):
        raise TypeError(f"layout must be a Layout, got {layout!r}")
    per_node = _checks.at_least("devices_per_node", devices_per_node, 1)
    nodes = _Nodes(min(layout.size, _MAX_RANKS), per_node)
    axes = [axis for axis, size in layout.sizes.items() if size > 1] or [layout.axes[0]]
    drawn = axes[:_MAX_PANELS]

    title = _title(layout)
    notes = _notes(layout, nodes, len(axes))
    body = [_text(_MARGIN, _MARGIN + 14, title, 16, bold=True)]
    top = _MARGIN + 18
    for note in notes:
        top += _LINE
        body.append(_text(_MARGIN, top, note, 12, _MUTED))

    headings = [_heading(layout, axis, nodes) for axis in drawn]
    widest = max(_width(line, size) for lines in headings for line, size, _ in lines)
    step_x = max(nodes.extent[0], widest) + _PANEL_GAP
    step_y = _HEADING + nodes.extent[1] + _PANEL_GAP
    bands = _ceil_div(len(drawn), max(1, (_PAGE_WIDTH - _GUTTER) // step_x))
    across = _ceil_div(len(drawn), bands)
    for number, (axis, heading) in enumerate(zip(drawn, headings, strict=True)):
        band, column = divmod(number, across)
        x, y = _MARGIN + _GUTTER + column * step_x, top + _PANEL_GAP + band * step_y + _HEADING
        body.append(f'<g transform="translate({x} {y})">')
        for row, (line, size, colour) in enumerate(heading):
            body.append(_text(0, 14 - _HEADING + row * _LINE, line, size, colour, bold=row == 0))
        if column == 0:
            body += _node_labels(nodes)
        body += _panel(layout, axis, nodes)
        body.append("</g>")

    width = 2 * _MARGIN + max(
        _GUTTER + across * step_x - _PANEL_GAP, _width(title, 18), *(_width(n, 11) for n in notes)
    )
    height = top + bands * step_y + _MARGIN
    # Attributes, not a style sheet, which would leak into the page of a notebook.
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" role="img" '
            'font-family="Helvetica, Arial, DejaVu Sans, sans-serif">',
            f"<title>{_escaped(title)}</title>",
            f'<rect width="{width}" height="{height}" fill="#fff"/>',
            *body,
            "</svg>\n",
        ]
    )


def _title(layout: Layout) -> str:
    sizes = [f"{_label(axis)}={size}" for axis, size in layout.sizes.items()]
    return ", ".join(sizes[:_MAX_PANELS]) + (", ..." if len(sizes) > _MAX_PANELS else "")


def _notes(layout: Layout, nodes: _Nodes, axes: int) -> list[str]:
    total = _count(_ceil_div(layout.size, nodes.per_node), "node")
    notes = [
        f"{_count(layout.size, 'rank')} on {total} of {_count(nodes.per_node, 'device')}. "
        "In each panel, ranks of one strong colour form one group."
    ]
    if any(size > 1 and layout.size > size * len(_COLOURS) for size in layout.sizes.values()):
        notes.append(f"After the first {len(_COLOURS)} groups, the colours repeat as tints.")
    if nodes.per_row > 1:
        notes.append(f"Each row holds {nodes.per_row} nodes and is labelled with its first.")
    if layout.size > nodes.ranks:
        notes.append(f"The panels describe only the first {nodes.ranks} ranks.")
    if axes > _MAX_PANELS:
        notes.append(f"Only the first {_MAX_PANELS} of {axes} axes are drawn.")
    return notes


def _heading(layout: Layout, axis: str, nodes: _Nodes) -> list[tuple[str, int, str]]:
    """The lines above a panel, as (text, font size, colour)."""
    size = layout.sizes[axis]
    # Judged on the ranks drawn, since a refactored layout would have to be searched to its end.
    crosses = any(
        layout.neighbor(axis, rank) // nodes.per_node != rank // nodes.per_node
        for rank in range(nodes.ranks)
    )
    return [
        (_label(axis), 15, _INK),
        (f"{_count(layout.size // size, 'group')} of {size:,}", 12, _MUTED),
        ("crosses nodes", 12, _ALERT) if crosses else ("within a node", 12, _MUTED),
    ]


def _node_labels(nodes: _Nodes) -> list[str]:
    return [
        _text(-_GUTTER, nodes.node_at(node)[1] + 14, f"node {node}", 11, _MUTED)
        for node in range(0, nodes.count, nodes.per_row)
    ]


def _panel(layout: Layout, axis: str, nodes: _Nodes) -> list[str]:
    width, height = nodes.box
    parts = ['<g font-size="10.5" text-anchor="middle">']
    for x, y in map(nodes.node_at, range(nodes.count)):
        parts.append(
            f'<rect x="{x + 0.5}" y="{y + 0.5}" width="{width - 2}" height="{height - 2}" rx="3" '
            f'fill="none" stroke="{_FRAME}"/>'
        )
    groups: dict[tuple[int, ...], int] = {}
    for rank in range(nodes.ranks):
        coords = layout.coords(rank)
        del coords[axis]
        group = groups.setdefault(tuple(coords.values()), len(groups))
        strong, tint = _COLOURS[group % len(_COLOURS)]
        fill, ink = (strong, "#fff") if group < len(_COLOURS) else (tint, _INK)
        x, y = nodes.cell_at(rank)
        parts.append(
            f'<rect x="{x}" y="{y}" width="{_CELL_WIDTH - 1}" height="{_CELL_HEIGHT - 1}" '
            f'fill="{fill}"/><text x="{x + (_CELL_WIDTH - 1) / 2}" y="{y + 11.5}" fill="{ink}">'
            f"{rank}</text>"
        )
    return [*parts, "</g>"]


def _text(x: int, y: int, text: str, size: int, colour: str = _INK, bold: bool = False) -> str:
    weight = ' font-weight="bold"' if bold else ""
    return (
        f'<text x="{x}" y="{y}" font-size="{size}" fill="{colour}"{weight}>{_escaped(text)}</text>'
    )


def _escaped(text: str) -> str:
    # Pure ASCII survives whatever encoding the document is saved in.
    return escape(text).encode("ascii", "xmlcharrefreplace").decode()


def _label(axis: str) -> str:
    """An axis name cut to length, without the control characters that XML cannot hold."""
    text = axis if axis.isprintable() else repr(axis)
    return text if len(text) <= _MAX_NAME else text[: _MAX_NAME - 3] + "..."


def _width(text: str, size: int) -> int:
    return round(len(text) * size * _CHARACTER)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
