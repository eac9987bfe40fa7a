import sys

import pytest

LOADER = """
    import functools
    from typing import TYPE_CHECKING

    if TYPE_CHECKING:
        from pandas import DataFrame

    @functools.cache
    def load(row_count: functools.Missing = 2) -> dict[str, DataFrame]:
        return {"train": {"x": list(range(row_count))}}
    """
STAGE = """
    from typing import TYPE_CHECKING

    if TYPE_CHECKING:
        from sealbook import Job

    def work(job: Job) -> None:
        job.log({"row_count": len(job.split("train")["x"])})
    """


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated eagerly")
def test_annotations_of_a_loader_and_a_stage_are_not_evaluated(lab, inline_jobs):
    lab.write("loader.py", LOADER)
    lab.write("work.py", STAGE)
    lab.write(
        "s.toml", 'name = "s"\ndata.load = "loader.py:load"\n[[stage]]\nname = "work"\nrun = "work.py:work"'
    )
    lab.ok("run", "s.toml", "--set", "data.row_count=3")
    assert lab.column("SELECT value FROM metrics") == [3]
    assert 'Did you mean "row_count"?' in lab.call("plan", "s.toml", "--set", "data.rowcount=3").err
