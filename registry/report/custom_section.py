"""Execution of the function that a study's protocol names under `report`, to add a section to its report.

An imported registry may be untrusted. The function therefore runs only if the user passes the protocol file,
or if a built-in protocol names the same function.
"""

from dataclasses import dataclass
from pathlib import Path

from registry.errors import InputError, SealbookError
from registry.model.settings import StudySettings
from registry.model.version import VersionName
from registry.protocol import toml_files
from registry.protocol.python_studies import load_protocol_document
from registry.protocol.validation import validate_protocol
from registry.report.parts import Section
from registry.source import capture, importer
from registry.views.reader import Reader

_TITLE = "The study's own section"


@dataclass(frozen=True)
class CustomSection:
    """The section that a study's own report function returned, or a placeholder if that is unavailable."""

    section: Section | None = None
    notice: str | None = None  # why the section is not there
    failure: str | None = None  # for the terminal only, as a traceback holds paths


def run_custom_section(
    reader: Reader, study: VersionName, settings: StudySettings, protocol_path: Path | None
) -> CustomSection:
    """Run the user-defined function that adds a section to the report of `study`, and return that section.

    The function is trusted, and is run, only if the protocol file `protocol_path` or a built-in protocol
    names it. If it is not trusted or it fails, the returned value holds a placeholder section and the reason.
    If the study has no such function, the returned value is empty.

    Args:
        reader: The read-only interface to the registry, which is passed to the function.
        settings: The study's stored settings, which name its protocol file and its report function.
        protocol_path: The protocol file that the user passed on the command line, if any.
    """
    installed = toml_files.find_built_in_protocols()
    file = protocol_path or installed.get(settings.origin)
    function = _read_report_function_name(file) if file else settings.report
    if function is None:
        return CustomSection()
    if file is None and function not in map(_read_report_function_name, installed.values()):
        notice = (
            "This study has a section of its own. It is code, so it runs only when you pass the protocol: "
            f"`sealbook report {Path(settings.origin).name} --as {study.study} -o FILE.html`"
        )
        return CustomSection(Section(_TITLE, [notice]), notice)

    code = capture.capture_source(
        function, file.resolve().parent if file else Path(__file__).parent, "report"
    )
    try:
        with importer.import_function(code) as build_section:
            section = build_section(reader, study.study)
        if not isinstance(section, Section):
            raise InputError(f"{code.function} must return a sealbook.Section, not {type(section).__name__}.")
    except Exception as error:
        failure = (
            str(error) if isinstance(error, SealbookError) else "\n" + importer.format_user_traceback(error)
        )
        placeholder = Section(_TITLE, [f"It could not be made: its code raised {type(error).__name__}."])
        return CustomSection(placeholder, failure=failure)
    return CustomSection(section)


def _read_report_function_name(file: Path) -> str | None:
    return validate_protocol(load_protocol_document(file), file.name).report
