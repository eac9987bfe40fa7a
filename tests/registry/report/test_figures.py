"""Charts as files."""

from xml.etree import ElementTree

from PIL import Image

from registry import Chart, Series
from registry.report.figures import draw_figure, save_figures


def test_bars_stack_within_their_rows():
    series = [Series("a", [1, 2], ["x", "y"], "bars"), Series("b", [5, 3], ["y", "x"], "bars")]
    (axes,) = draw_figure(Chart("t", "", "", series)).axes
    bars = [(round(bar.get_center()[1]), bar.get_x(), bar.get_width()) for bar in axes.patches]
    assert bars == [(0, 0, 1), (1, 0, 2), (1, 2, 5), (0, 1, 3)]


def test_an_interval_lies_along_the_axis_of_the_values():
    for y, ends in ((["row"], [[1, 0], [4, 0]]), ([3], [[2, 1], [2, 4]])):
        (axes,) = draw_figure(Chart("t", "", "", [Series("a", [2], y, low=[1], high=[4])])).axes
        assert axes.collections[0].get_segments()[0].tolist() == ends


def test_titles_become_distinct_file_names_in_the_output_directory_and_files_are_reproducible(tmp_path):
    chart = Chart("../Costs", "from $1 to $2", "損失", [Series("_a", [1, 2], [3, None], "line")])
    assert save_figures([chart, chart], tmp_path) == ["costs", "costs.2"]
    assert (tmp_path / "costs.svg").read_bytes() == (tmp_path / "costs.2.svg").read_bytes()
    assert {"from $1 to $2", "損失", "_a"} <= set(
        ElementTree.parse(tmp_path / "costs.svg").getroot().itertext()
    )
    with Image.open(tmp_path / "costs.png") as image:
        assert (image.format, image.width) == ("PNG", 1280)
