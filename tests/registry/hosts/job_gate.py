"""Stages that block until a test opens a gate, so that the test can act while they run."""

import textwrap

from tests.lab import wait_until
from tests.registry import toy


class Gate:
    def __init__(self, directory):
        self._directory = directory / "gate"
        self._directory.mkdir()
        self.code = textwrap.dedent(f"""
            import os, pathlib, time, psutil
            gate = pathlib.Path({str(self._directory)!r})
            (gate / f"{{os.getpid()}}-{{psutil.Process().parent().ppid()}}").touch()
            while not (gate / "open").exists():
                time.sleep(0.02)
            """)

    def write_gated_toy_study(self, lab):
        """Write the toy study, with training jobs that block at this gate after they have logged."""
        toy.write_study(lab).edit(
            "train.py", "    job.checkpoint", textwrap.indent(self.code, "    ") + "    job.checkpoint"
        )

    def wait_for_blocked_jobs(self, count):
        """Wait until `count` jobs have reached the gate. Return the PIDs of each job and its supervisor."""
        wait_until(lambda: len(list(self._directory.glob("*-*"))) >= count)
        return [tuple(map(int, path.name.split("-"))) for path in self._directory.glob("*-*")]

    def open(self):
        (self._directory / "open").touch()


def wait_for_exit(process, expected_code=0):
    try:
        output = process.communicate(timeout=120)[0]
    finally:
        process.kill()
    assert process.returncode == expected_code, output
    return output


def strip_job_keys(findings):
    """Return `findings` without the job keys, which change when the gate's code is added to the source."""
    return findings | {"jobs": [{**job, "job_key": None} for job in findings["jobs"]]}
