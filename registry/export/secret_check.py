"""A scan that stops archives, reports and tracker uploads from containing a secret, such as an API key.

A registry can contain a secret if an earlier release recorded it, or if it was recorded on a host where its
value was not known to be secret.
"""

import html
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from sqlalchemy import Connection

from registry.db.reporting import text_cells
from registry.errors import RefusedError
from registry.handle import Registry
from registry.redaction import known_values
from registry.redaction.classification import Secret
from registry.redaction.file_contents import choose_scan_depth
from registry.redaction.scanner import ALLOW_VARIABLE, ScanDepth, SecretScanner

_MAX_LISTED_LOCATIONS = 10
_PAGE_CODE = re.compile(r"<script>.*?</script>", re.DOTALL)  # a page's data is in scripts with a type
_JSON_ESCAPE = re.compile(r"\\u00([23][0-9a-f])")  # Jinja escapes <, >, & and ' in JSON


class SecretCheck:
    """A scanner for secrets, such as API keys, in data that is about to be exported.

    The `search_*` methods collect the locations of secrets. `require_no_secrets` then raises if there are
    any.
    """

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        project = registry.db.location.project
        self._project_directory = project or Path.cwd()
        self._scanner = SecretScanner.from_directories(self._project_directory)
        self._locations: dict[tuple[str, Secret], None] = {}

    def scan_database_cells(self, connection: Connection, within: str | None = None) -> None:
        """Search the database's text cells for secrets, such as API keys, and remember where each was found.

        Args:
            within: Text that is about to be exported. If it is set, a secret that does not also occur in this
                text is ignored.
        """
        for table, column, event_id, text in list(self._list_cells_with_secrets(connection)):
            content = text.encode(errors="surrogatepass")
            subject = self._scanner.redact(text_cells.get_event_subject(connection, event_id))
            for start, end, secret in self._scanner.find_secrets(content):
                if within is None or content[start:end].decode(errors="replace") in within:
                    self._locations[f"{table}.{column} of event {event_id} ({subject})", secret] = None

    def scan_stored_file(self, digest: str, name: str | None, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """Yield a stored file's `chunks` unchanged, while searching them for secrets, such as API keys.

        Each secret found is remembered, so that `require_no_secrets` raises later.

        Args:
            digest: The file's hash.
            name: The file's name, or None for a file of arrays or a job's saved state. A file without a name
                is searched only for the exact values of known secrets, such as those in environment
                variables. It is not searched for text that only has the format of an API token.
        """
        first_chunk = next(chunks, b"")
        secrets = self._find_secrets_in_module(name, first_chunk) if name else []
        depth = choose_scan_depth(name, first_chunk, ScanDepth.TOKENS) if name else ScanDepth.KNOWN_VALUES
        yield from self._scanner.scan_chunks(chain([first_chunk], chunks), depth, secrets)
        location = f"the stored file {digest[:12]}" + (f" ({self._scanner.redact(name)})" if name else "")
        self._locations.update(dict.fromkeys((location, secret) for secret in secrets))

    def scan_html_page(self, page: str) -> None:
        """Search the text and embedded JSON of the HTML `page` for secrets, and remember their locations.

        JavaScript code is skipped, because the embedded BokehJS library contains a string that matches as a
        token.
        """
        text = _JSON_ESCAPE.sub(lambda match: chr(int(match[1], 16)), _PAGE_CODE.sub("", page))
        self.scan_exported_text(html.unescape(text), "the page")

    def scan_exported_text(self, text: str, description: str) -> None:
        """Search `text`, which is about to be exported, for secrets, and remember where they came from.

        The remembered locations are the database cells that contain the same secrets.

        Args:
            description: A name for `text`. It is remembered as the location if no search has found any
                location, but `text` contains the exact value of a known secret, such as one in an environment
                variable.
        """
        if self._scanner.find_secrets(text):
            self._registry.db.read_with_retry(lambda connection: self.scan_database_cells(connection, text))
            if not self._locations:  # the match comes from stored arrays, or is a false positive
                matches = self._scanner.find_secrets(text, ScanDepth.KNOWN_VALUES)
                self._locations = dict.fromkeys((description, match.secret) for match in matches)

    def require_no_secrets(self, consequence: str) -> None:
        """Raise `RefusedError` if any earlier `search_*` call found a secret.

        Args:
            consequence: The phrase for the error message that says what was not done, such as "nothing was
                exported".
        """
        if not self._locations:
            return
        lines = [
            f"  {location}: {secret}" for location, secret in list(self._locations)[:_MAX_LISTED_LOCATIONS]
        ]
        if omitted_count := len(self._locations) - len(lines):
            lines.append(f"  and {omitted_count:,} more")
        names = ",".join(sorted({secret.name for _, secret in self._locations}))
        raise RefusedError(
            f"the registry holds a secret, so {consequence}:\n" + "\n".join(lines) + "\n"
            "The ledger cannot be changed. Revoke each credential with its provider, and then repeat the "
            f"command with {ALLOW_VARIABLE}={names}. That also serves for a value that is no secret."
        )

    def _list_cells_with_secrets(self, connection: Connection) -> Iterator[text_cells.TextCell]:
        return (
            cell
            for cell in text_cells.iter_distinct_ledger_strings(connection)
            if self._scanner.find_secrets(cell.text)
        )

    def _find_secrets_in_module(self, name: str, content: bytes) -> list[Secret]:
        """Return the secrets that `content`, the source of the stored Python file `name`, defines.

        Release 0.2.0 stored files such as credentials.py. The project's current files may no longer contain
        those secrets, so the stored source itself is parsed for them. The list is empty if `name` is not a
        Python file.
        """
        if not name.endswith(".py"):
            return []
        values = known_values.parse_file_secrets(
            self._project_directory / name, content, self._project_directory
        )
        return [match.secret for match in SecretScanner(values).find_secrets(content, ScanDepth.KNOWN_VALUES)]
