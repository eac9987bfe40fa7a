"""The option `--verbose`."""

import logging
import re
from unittest import mock

import pytest

from registry.errors import InputError
from registry.handle import Registry
from registry.log import get_logger
from registry.release import RELEASE
from tests.registry.redaction.leaks import make_secret

LOG_LINE = re.compile(r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3} (sealbook[\w.]*): (.*)$", re.MULTILINE)


def list_logger_names(stderr):
    return [name for name, _ in LOG_LINE.findall(stderr)]


@pytest.mark.parametrize(
    "arguments",
    [
        "-v studies",
        "studies -v",
        "--verbose studies --verbose",
        "budget -v set cloud --cap 1 --hourly 1",
        "budget set cloud --cap 1 --hourly 1 --verbose",
    ],
)
def test_the_option_logs_once_from_any_position(lab, arguments):
    result = lab.call(*arguments.split())
    assert result.code == 0, result.err
    assert list_logger_names(result.err).count("sealbook.cli.verbose") == 1
    assert f"Sealbook {RELEASE} on Python" in result.err
    assert ("sealbook.cli.options", f"Using the database {lab.db}") in LOG_LINE.findall(result.err)


def test_the_option_does_not_change_standard_output(lab):
    assert lab.ok("studies", "--format", "json", "-v") == lab.ok("studies", "--format", "json")


def test_nothing_is_logged_without_the_option_even_after_a_verbose_command(lab):
    sealbook_logger = logging.getLogger("sealbook")
    initial_state = (sealbook_logger.level, sealbook_logger.propagate, list(sealbook_logger.handlers))
    assert lab.call("-v", "audit", "--no-such-option").code == 2
    assert (sealbook_logger.level, sealbook_logger.propagate, sealbook_logger.handlers) == initial_state
    assert lab.call("studies", "--format", "json").err == ""


def test_the_help_of_a_subcommand_lists_the_option_once(lab):
    lab.ok("studies", "-v")
    assert lab.ok("studies", "--help").count("--verbose") == 1


def test_the_option_can_be_the_value_of_another_option(lab):
    result = lab.call("studies", "--format", "-v")
    assert (result.code, list_logger_names(result.err)) == (2, [])


def test_records_are_plain_text(lab):
    def log_markup(_):
        get_logger("registry.example").debug("[bold]name[/bold] \x1b[2J")
        raise InputError("unreachable")

    with mock.patch.object(Registry, "open", side_effect=log_markup):
        result = lab.call("audit", "-v")
    assert ("sealbook.example", r"[bold]name[/bold] \x1b[2J") in LOG_LINE.findall(result.err)


def test_the_database_password_is_not_logged(lab):
    password = make_secret("Url")
    with mock.patch.object(Registry, "open", side_effect=InputError("unreachable")):
        result = lab.call("-v", "--db", f"postgresql://me:{password}@localhost/lab", "audit")
    assert "Using the database postgresql://me:***@localhost/lab" in result.err
    assert password not in result.text


def test_a_handled_error_stays_redacted_and_has_no_traceback(lab, monkeypatch):
    secret = make_secret("Token")
    monkeypatch.setenv("SERVICE_TOKEN", secret)
    with mock.patch.object(Registry, "open", side_effect=InputError(f"the service rejected {secret}")):
        result = lab.call("audit", "-v")
    assert (result.code, "the service rejected" in result.err) == (2, True)
    assert list_logger_names(result.err)
    assert secret not in result.text
    assert "Traceback" not in result.text


def test_an_unexpected_error_propagates_without_being_logged(lab):
    records = []
    with (
        mock.patch.object(Registry, "open", side_effect=ValueError("held-out value 0.93")),
        mock.patch.object(logging.Handler, "format", side_effect=lambda record: records.append(record) or ""),
        pytest.raises(ValueError, match="held-out value"),
    ):
        lab.call("audit", "-v")
    assert records
    assert not [record for record in records if record.exc_info or "0.93" in record.getMessage()]
