"""A study is called sealed only if it has a held-out split."""

import pytest

from tests.registry import toy
from tests.registry.web.app_server import serve_app


@pytest.mark.parametrize("held_out", [None, "[]", '["test"]'])
def test_a_frozen_study_says_whether_it_has_held_out_data(lab, inline_jobs, held_out):
    protocol = toy.write_one_stage(lab, "pass", data=held_out is not None)
    if held_out:
        lab.edit(protocol, '["test"]', held_out)
    lab.ok("run", protocol)
    lab.ok("report", "one")
    with serve_app(lab) as client:
        screens = [client.get(path).text for path in ("/", "/studies/one")]
    is_sealed = held_out == '["test"]'
    assert ["frozen, still sealed" in screen for screen in screens] == [is_sealed] * 2
    methods = lab.ok("results", "one", "--format", "markdown")
    texts = [*screens, (lab.directory / "one.html").read_text(), lab.ok("status"), methods]
    assert ["no held-out data" in text.lower() for text in texts] == [not is_sealed] * 5
