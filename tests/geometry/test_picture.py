from collections import defaultdict
from xml.etree import ElementTree

import pytest

from rankmesh.geometry import Layout
from rankmesh.geometry.picture import layout_svg

SVG = "{http://www.w3.org/2000/svg}"


def texts(element):
    return [text.text for text in element.iter(f"{SVG}text")]


def cells(panel):
    """(rank, rectangle) for each cell of a panel."""
    parts = list(panel.find(f"{SVG}g"))
    return [(int(p.text), parts[i - 1]) for i, p in enumerate(parts) if p.tag == f"{SVG}text"]


@pytest.mark.parametrize(
    ("layout", "per_node"),
    [
        (Layout(dp=1), 8),
        (Layout(pp=2, dp=2, tp=2), 8),
        (Layout(dp=5, tp=3), 4),
        (Layout(dp=9, tp=16), 72),
        (Layout(dp=100, tp=2), 1),
        (Layout(pp=4, dp=8, cp=2, tp=8), 8),
        (Layout(dp=4, pp=2, tp=3).refactor(("dp", "tp"), edp=3, ep=4), 8),
    ],
    ids=repr,
)
def test_panels_show_the_groups(layout, per_node):
    root = ElementTree.fromstring(layout_svg(layout, per_node))
    for axis, panel in zip(layout.axes, root.findall(f"{SVG}g"), strict=True):
        assert texts(panel)[0] == axis
        assert ("crosses nodes" in texts(panel)) == layout.crosses_nodes(axis, per_node)
        left, top = map(int, panel.get("transform")[len("translate(") : -1].split())
        by_colour, places = defaultdict(list), set()
        for rank, cell in cells(panel):
            by_colour[cell.get("fill")].append(rank)
            places.add((int(cell.get("x")), int(cell.get("y"))))
            assert left + int(cell.get("x")) + int(cell.get("width")) < int(root.get("width"))
            assert top + int(cell.get("y")) + int(cell.get("height")) < int(root.get("height"))
        assert len(places) == layout.size
        assert list(by_colour.values())[:8] == [list(group) for group in layout.groups(axis)[:8]]


def test_notebooks_get_the_same_picture():
    layout = Layout(dp=2, tp=4)
    assert layout._repr_svg_() == layout_svg(layout)


@pytest.mark.parametrize("axis", ["<b>x</b>", "a&b", "\"'", "]]>", "数据"])
def test_names_stay_text(axis):
    root = ElementTree.fromstring(layout_svg(Layout(**{axis: 2})))
    assert axis in texts(root)
    assert {e.tag.removeprefix(SVG) for e in root.iter()} == {"svg", "title", "g", "rect", "text"}


@pytest.mark.parametrize("axis", ["a\0b", "\ud800", "x" * 10_000], ids=["nul", "surrogate", "long"])
def test_awkward_names_give_a_valid_small_picture(axis):
    assert int(ElementTree.fromstring(layout_svg(Layout(**{axis: 2}))).get("width")) < 1000


@pytest.mark.parametrize(
    "layout",
    [
        Layout(dp=10**9, tp=8),
        Layout(dp=10**6, pp=10**6, tp=8).refactor(("dp", "tp"), edp=-1, ep=4),
        Layout(**{f"a{i}": 2 for i in range(40)}),
    ],
)
def test_huge_layouts_give_a_bounded_picture(layout):
    picture = layout_svg(layout)
    assert len(picture) < 600_000
    assert "only the first 512 ranks" in picture


def test_bad_input():
    with pytest.raises(TypeError, match="layout must be a Layout, got 8"):
        layout_svg(8)
    with pytest.raises(ValueError, match="devices_per_node must be at least 1, got 0"):
        layout_svg(Layout(dp=2), 0)
