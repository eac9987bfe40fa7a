"""Runs commands in a process that cannot write to its registry, and prints each result as JSON."""

import json
import os
import resource
import shutil
import subprocess
import sys
import traceback
from dataclasses import astuple
from pathlib import Path

import pytest

from tests.lab import CliResult, Lab

ROOT = Path(__file__).parents[3]

# Root ignores file permissions unless it drops these capabilities.
UNPRIVILEGED_PREFIX = (
    ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
)
MOUNT_NAMESPACE_PREFIX = ["unshare", "--map-root-user", "--mount"]
PREFIXES = {
    "permissions": UNPRIVILEGED_PREFIX,
    "read-only mount": MOUNT_NAMESPACE_PREFIX,
    "full disk": MOUNT_NAMESPACE_PREFIX,
    "quota": [],
}


def get_prefix(confinement):
    """The command prefix for this confinement. Skips the test if the prefix does not work on this host."""
    prefix = PREFIXES[confinement]
    if prefix and (not shutil.which(prefix[0]) or subprocess.run([*prefix, "true"]).returncode):
        pytest.skip(f"needs `{' '.join(prefix)}`")
    return prefix


def start_confined_process(confinement, source, mount_point):
    """Start a process that copies `source` to `mount_point` and makes it unwritable. See `send_command`."""
    command = [
        *get_prefix(confinement),
        sys.executable,
        "-B",
        "-m",
        __name__,
        confinement,
        source,
        mount_point,
    ]
    return subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def send_command(process, directory, *args):
    print(json.dumps([str(directory), *map(str, args)]), file=process.stdin, flush=True)
    return CliResult(*json.loads(process.stdout.readline()))


def set_writable(directory, is_writable):
    subprocess.run(["chmod", "-R", "u+w" if is_writable else "a-w", directory], check=True)


def _apply_confinement(confinement, source, mount_point):
    mount_point.mkdir()
    if PREFIXES[confinement] == MOUNT_NAMESPACE_PREFIX:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", mount_point], check=True)
    shutil.copytree(source, mount_point, dirs_exist_ok=True)
    if confinement == "permissions":
        set_writable(mount_point, False)
    elif confinement == "read-only mount":
        subprocess.run(["mount", "-o", "remount,ro,bind", mount_point], check=True)
    elif confinement == "quota":
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))


def _fill_disk(mount_point):
    with (mount_point / "filler").open("ab", buffering=0) as filler, pytest.raises(OSError, match="No space"):
        while True:
            filler.write(bytes(1 << 20))


def _run_command(lab, args):
    if args[0] != "GET":
        return lab.call(*args)
    from tests.registry.web.app_server import serve_app

    with serve_app(lab) as client:
        responses = [client.get(path) for path in args[1:]]
    return CliResult(max(response.status_code for response in responses), responses[-1].text, "")


def _serve_commands(confinement, source, mount_point):
    _apply_confinement(confinement, source, mount_point)
    os.environ |= {"SEALBOOK_CACHE": str(mount_point / "cache"), "TMPDIR": str(mount_point)}
    for line in sys.stdin:
        directory, *args = json.loads(line)
        if confinement == "full disk":
            _fill_disk(mount_point)  # Refill before each command, because a WAL checkpoint frees space.
        try:
            result = _run_command(Lab(directory), args)
        except Exception:
            result = CliResult(-1, "", traceback.format_exc())
        print(json.dumps(astuple(result)), flush=True)


if __name__ == "__main__":
    _serve_commands(sys.argv[1], *map(Path, sys.argv[2:]))
