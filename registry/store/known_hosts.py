"""Verifies an SSH server against a `known_hosts` file, in the format that sshd(8) describes.

paramiko's own parser is not used, because it fails on the markers `@cert-authority` and `@revoked`, and does
not verify certificates.
"""

import base64
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import paramiko
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization

_AUTHORITY, _REVOKED = "@cert-authority", "@revoked"
_CERTIFICATE_SUFFIX = "-cert-v01@openssh.com"
_DEFAULT_PORT = 22


@dataclass(frozen=True)
class _Entry:
    marker: str  # empty for a host's own key
    patterns: list[str]
    key_type: str
    key: bytes  # in SSH's wire format

    def matches_host(self, name: str) -> bool:
        """Return whether this `known_hosts` entry applies to the host `name`.

        It applies if at least one of its patterns matches `name`, and no matching pattern starts with "!".
        """
        matching = [pattern for pattern in self.patterns if _matches_pattern(pattern.removeprefix("!"), name)]
        return bool(matching) and not any(pattern.startswith("!") for pattern in matching)


class KnownHostsPolicy(paramiko.MissingHostKeyPolicy):  # type: ignore[misc]
    """A paramiko policy that verifies an SSH server's host key or certificate against a `known_hosts` file.

    Do not load host keys into the `SSHClient` that uses this policy. paramiko calls the policy only for a
    host that it has no key for.

    Args:
        path: The path of the `known_hosts` file.
        host: The server's host name.
        port: The server's port, or None for the default port.
    """

    def __init__(self, path: Path, host: str, port: int | None) -> None:
        self._path, self._host = path, host.lower()
        name = self._host if port in (None, _DEFAULT_PORT) else f"[{self._host}]:{port}"
        entries = _read_known_hosts_entries(path)
        self._host_keys = [entry for entry in entries if not entry.marker and entry.matches_host(name)]
        # As in OpenSSH, an authority that is listed without a port is trusted on every port.
        self._authority_keys = {
            entry.key
            for entry in entries
            if entry.marker == _AUTHORITY and (entry.matches_host(name) or entry.matches_host(self._host))
        }
        self._revoked_keys = {entry.key for entry in entries if entry.marker == _REVOKED}

    def create_transport(self, *args: Any, **options: Any) -> paramiko.Transport:
        """Create a paramiko transport that prefers the host key types that `known_hosts` can verify.

        Pass this method to `SSHClient.connect` as `transport_factory`.
        """
        rank_algorithm = self._rank_algorithm

        class Transport(paramiko.Transport):  # type: ignore[misc]
            @property
            def preferred_keys(self) -> tuple[str, ...]:
                """The host key algorithms, with those that `known_hosts` can verify first."""
                return tuple(sorted(super().preferred_keys, key=rank_algorithm))

        return Transport(*args, **options)

    def missing_host_key(self, _client: object, _name: str, key: paramiko.PKey) -> None:
        """Raise SSHException unless `key` is listed for the host, or is certified by a listed authority."""
        certificate = _load_certificate(key)
        signing_key = _get_signing_key(certificate) if certificate else None
        if self._revoked_keys & {key.asbytes(), signing_key}:
            raise paramiko.SSHException(
                f"its host key, or the authority that signed it, is marked {_REVOKED} in {self._path}.\n"
                "Ask the server's administrator for a new host key"
            )
        if any(entry.key == key.asbytes() for entry in self._host_keys):
            return
        if certificate and signing_key in self._authority_keys:
            if defect := _find_certificate_defect(certificate, self._host):
                raise paramiko.SSHException(
                    f"its host certificate {defect}.\nAsk the server's administrator for a new certificate"
                )
            return
        if self._host_keys:
            raise paramiko.SSHException(
                f"its host key {key.fingerprint} differs from the one in {self._path}.\n"
                "Confirm the new key with the server's administrator before you replace the entry"
            )
        raise paramiko.SSHException(
            f"its host key is not in {self._path}.\nConnect once with `ssh`, and accept the key"
        )

    def _rank_algorithm(self, algorithm: str) -> int:
        if algorithm.endswith(_CERTIFICATE_SUFFIX):
            return 0 if self._authority_keys else 3
        key_type = "ssh-rsa" if algorithm.startswith("rsa-sha2-") else algorithm
        return 1 if any(entry.key_type == key_type for entry in self._host_keys) else 2


def _read_known_hosts_entries(path: Path) -> list[_Entry]:
    """Parse the `known_hosts` file at `path`. A missing file has no entries.

    Comments and malformed lines are skipped, as in OpenSSH.
    """
    entries = []
    with suppress(FileNotFoundError):
        for fields in map(str.split, path.read_text(errors="replace").splitlines()):
            if fields and not fields[0].startswith("#"):
                marker = fields.pop(0) if fields[0].startswith("@") else ""
                with suppress(ValueError):
                    patterns, key_type, key = fields[:3]
                    entries.append(_Entry(marker, patterns.split(","), key_type, base64.b64decode(key)))
    return entries


def _matches_pattern(pattern: str, name: str) -> bool:
    """Return whether the host `name` matches `pattern`, which is hashed or may contain `*` and `?`."""
    if pattern.startswith("|1|"):
        try:
            return bool(paramiko.HostKeys.hash_host(name, pattern) == pattern)
        except (AssertionError, ValueError):  # paramiko asserts the length of the salt
            return False
    expression = re.escape(pattern.lower()).replace(r"\*", ".*").replace(r"\?", ".")
    return re.fullmatch(expression, name) is not None


def _load_certificate(key: paramiko.PKey) -> serialization.SSHCertificate | None:
    """Return the certificate that the server sent with `key`, or None if it is absent or unsupported."""
    if (blob := key.public_blob) is not None:
        with suppress(UnsupportedAlgorithm, ValueError):
            line = blob.key_type.encode() + b" " + base64.b64encode(blob.key_blob)
            if isinstance(
                identity := serialization.load_ssh_public_identity(line), serialization.SSHCertificate
            ):
                return identity
    return None


def _get_signing_key(certificate: serialization.SSHCertificate) -> bytes:
    line = certificate.signature_key().public_bytes(
        serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
    )
    return base64.b64decode(line.split()[1])


def _find_certificate_defect(certificate: serialization.SSHCertificate, host: str) -> str | None:
    """Return why the SSH `certificate` is not valid for `host`, or None if it is valid.

    The reason is a phrase to follow "the certificate", such as "has an invalid signature".
    """
    try:
        certificate.verify_cert_signature()
    except InvalidSignature:
        return "has an invalid signature"
    if certificate.type is not serialization.SSHCertificateType.HOST:
        return "is a user certificate"
    if certificate.critical_options:
        return "has unsupported critical options"
    if not certificate.valid_after <= time.time() < certificate.valid_before:
        return "has expired, or is not yet valid"
    if not any(
        _matches_pattern(name.decode(errors="replace"), host) for name in certificate.valid_principals
    ):
        return f"does not list {host} as a principal"
    return None
