"""Follow a page of the manual as a reader would: save its files, make its edits and type its commands.

Every block must be one of these, and any other fails the test.

| Block | What is done |
|---|---|
| any, after a paragraph that ends in "this as `NAME`:" | it is saved under that name |
| `diff`, after one that ends in "`NAME`:" | it is applied to that file |
| `sh` | each line is run in bash, and must succeed |
| `console` | each line after a `$` likewise, and must print the lines that follow it, if there are any |
"""

import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

import httpx
from markdown_it import MarkdownIt

REFUSED_EXIT_CODE = 3
COMMAND_PATTERN = re.compile(r"(sealbook|make|pip|python3?|pytest|source|git|cd|mkdir|export) ")


class Shell:
    """A shell session. Each command starts with the directory and environment that the previous one left."""

    def __init__(self, directory, environment):
        self.directory, self.environment = Path(directory), environment
        self.stdout_by_command = {}  # keys omit a command's trailing comment

    def run(self, command):
        """Run `command` in bash, and return its exit code, standard output and standard error."""
        with tempfile.NamedTemporaryFile("r") as state, tempfile.TemporaryFile("w+") as stderr_file:
            with subprocess.Popen(
                ["bash", "-c", f"{command}\ncode=$?; env -0 > {state.name}; exit $code"],
                cwd=self.directory,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=stderr_file,
                text=True,
                start_new_session=True,
            ) as process:
                stdout = "".join(_probe_server_url(line, process) for line in process.stdout)
            self.environment = dict(entry.split("=", 1) for entry in state.read().split("\0")[:-1])
            self.directory = Path(self.environment["PWD"])
            self.stdout_by_command[re.sub(r"\s+#.*", "", command)] = stdout
            stderr_file.seek(0)
            return process.returncode, stdout, stderr_file.read()


def _probe_server_url(line, process):
    """Return `line`. If it is the web app's URL, first request it and stop the server with SIGINT."""
    if line.startswith("http://127.0.0.1:"):
        try:
            httpx.get(line.strip(), trust_env=False, timeout=60, follow_redirects=True).raise_for_status()
        finally:
            os.killpg(process.pid, signal.SIGINT)
    return line


def run_manual_page(page, shell):
    """Run every block of `page`, and return the commands that its text mentions and no block has run."""
    paragraph, mentioned = "", set()
    for token in MarkdownIt().parse(page):
        if token.type == "inline":
            paragraph = " ".join(token.content.split())
            mentioned |= {child.content for child in token.children if child.type == "code_inline"}
        elif token.type in ("fence", "code_block", "html_block"):
            _run_block(token.info, token.content, paragraph, shell)
            paragraph = ""
    return set(filter(COMMAND_PATTERN.match, mentioned)) - set(shell.stdout_by_command)


def _run_block(language, body, paragraph, shell):
    if save_match := re.search(r"this as `([^`]+)`:$", paragraph):
        (shell.directory / save_match[1]).write_text(body)
    elif language == "diff" and (edit_match := re.search(r"`([^`]+)`:$", paragraph)):
        _apply_diff(shell.directory / edit_match[1], body.splitlines())
    elif language == "sh":
        for command in body.splitlines():
            _run_command(command, "", shell)
    elif language == "console" and body.startswith("$ "):
        for command, expected_output in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", body, re.M):
            _run_command(command, expected_output, shell)
    else:
        raise AssertionError(f"Nothing runs this block. tests/walkthrough.py lists the kinds.\n{body}")


def _apply_diff(path, lines):
    old, new = ("".join(f"{line[1:]}\n" for line in lines if line[:1] != other) for other in "+-")
    assert path.read_text().count(old) == 1, f"{path.name} must have these lines once:\n{old}"
    path.write_text(path.read_text().replace(old, new))


def _run_command(command, expected_output, shell):
    code, output, stderr = shell.run(command)
    expected_code = REFUSED_EXIT_CODE if re.search("^Refused:", expected_output, re.M) else 0
    assert code == expected_code, f"`{command}` exited with {code}:\n{output}{stderr}"
    # Standard error is compared only on failure, since it also has progress output that depends on timing.
    output += stderr if code else ""
    assert not expected_output or matches_output(output, expected_output), (
        f"`{command}` prints something else:\n{output}"
    )


def matches_output(actual, expected):
    """Return whether `actual` matches `expected`, in which `...` stands for any text.

    Hashes, dates, line breaks and the widths of boxes may differ.
    """
    parts = [re.escape(_normalize_output(part)) for part in expected.split("...")]
    return re.fullmatch(".*".join(parts), _normalize_output(actual)) is not None


def _normalize_output(text):
    text = re.sub(r"\b[0-9a-f]{12,}\b", "HASH", text)
    text = re.sub(r"\d{4}-\d\d-\d\d", "DATE", text)
    return " ".join(re.sub("[─│╭╮╰╯]", " ", text).split())
