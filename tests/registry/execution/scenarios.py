"""Helpers that put many small stages in one study, so that they share one run and one fork server."""

import json
import textwrap

IMPORTS = """
import _thread, asyncio, atexit, multiprocessing, os, pathlib, signal, subprocess, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
import sealbook
"""
STAGE_KINDS = ("script", "function")


def write_scenarios(lab, bodies, helpers=""):
    """Write each of `bodies` as a stage KIND_NAME for each of `STAGE_KINDS`, and return the protocol's file
    name.
    """
    protocol = 'name = "scenarios"\n'
    header = IMPORTS + textwrap.dedent(helpers)
    for name, indented_body in bodies.items():
        body = textwrap.dedent(indented_body).strip()
        lab.write(f"script_{name}.py", f"{header}\njob = sealbook.current_job()\n{body}\n")
        lab.write(f"function_{name}.py", f"{header}\ndef work(job):\n{textwrap.indent(body, '    ')}\n")
        for stage, suffix in ((f"script_{name}", ""), (f"function_{name}", ":work")):
            protocol += (
                f'[[stage]]\nname = "{stage}"\nrun = {json.dumps(f"{stage}.py{suffix}")}\ntimeout = 60\n'
            )
    return lab.write("scenarios.toml", protocol).name


def list_attempts(lab, stage):
    return lab.sql(
        "SELECT status, reason FROM attempts WHERE stage = :stage ORDER BY attempt_id", stage=stage
    )


def list_metric_names(lab, stage):
    return lab.column("SELECT name FROM metrics WHERE stage = :stage ORDER BY name", stage=stage)
