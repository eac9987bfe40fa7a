"""A job that prints a lot takes bounded disk space, and its stored log is the same."""

import sys

import pytest

from registry.execution.worker import output_trimming
from registry.model.output import MAX_LOG_BYTES
from tests.registry import toy

LINE_COUNT, TAIL_BYTES = 20_000, 2 * MAX_LOG_BYTES  # lines of 1,000 bytes
STAGE = f"""
for phase in ("before", "after"):
    for index in range({LINE_COUNT} // 2):
        print(f"{{phase}} {{index}} ".ljust(999, "."), flush=True)
    job.split("test")
deadline = time.monotonic() + 20
while (allocated_bytes := os.fstat(1).st_blocks * 512) > 7_000_000 and time.monotonic() < deadline:
    time.sleep(0.01)
job.log({{"allocated_bytes": allocated_bytes}})
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux deallocates part of a file")
def test_the_output_file_is_bounded_and_the_log_has_both_ends_of_each_phase(lab, monkeypatch):
    monkeypatch.setattr(output_trimming, "TAIL_BYTES", TAIL_BYTES)
    result = lab.call("run", toy.write_one_stage(lab, STAGE, 'opens = ["test"]', data=True), "--open")
    assert result.code == 0
    assert lab.column("SELECT value FROM metrics")[0] <= 7_000_000
    assert "\0" not in result.err and "bytes are left out here" in result.err and "after 9999 " in result.err
    log = lab.ok("logs", 1)
    assert "\0" not in log
    assert all(f"{phase} {index} " in log for phase in ("before", "after") for index in (0, 400, 9600, 9999))
