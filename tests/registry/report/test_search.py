"""The search over all results."""

from tests.browser import browser, has_horizontal_overflow, read_cells, visit_page
from tests.registry import toy
from tests.registry.report.conftest import write_report_page

__all__ = ["browser"]

BODY = """
    for k in range(450, 0, -1):
        by_seed = {1: -1234.5 * k, 2: -1235.5 * k}
        job.result("error_of_the_frozen_policy_against_the_full_network", by_seed, {"k": k})
    job.result("error", {1: 1.0})
    """
FIND_CLIPPED_CELLS = """cells => cells.filter(cell => {
    const range = document.createRange();
    range.selectNodeContents(cell);
    const [text, shown] = [range, cell.closest(".scroll")].map(each => each.getBoundingClientRect());
    return text.width && (text.left < shown.left - 0.5 || text.right > shown.right + 0.5);
}).map(cell => cell.textContent)"""


def test_the_exact_match_comes_first_and_no_number_is_cut_off(lab, inline_jobs, browser):
    lab.ok("run", toy.write_one_stage(lab, BODY))
    with visit_page(browser, write_report_page(lab, "one"), 390) as page:

        def search_results(query):
            page.get_by_label("Words in the name").fill(query)
            return read_cells(page.locator("#results"))

        rows = search_results("k=1")
        assert (rows[0][1], len(rows)) == ("k=1", 111)
        assert page.inner_text("[role=status]") == "111 of 451; 1 exact match comes first"
        assert [row[5] for row in search_results("#417")] == ["417"]
        assert [row[5] for row in search_results("#41")][:2] == ["41", "410"]
        assert search_results("417")[0][5] == "417"
        assert search_results("error")[0][0] == "error"
        assert search_results("no such words") == []

        assert len(search_results("")) == 200
        for width in (390, 700, 900):
            page.set_viewport_size({"width": width, "height": 900})
            assert page.locator("#results td").evaluate_all(FIND_CLIPPED_CELLS) == []
            assert not has_horizontal_overflow(page)
