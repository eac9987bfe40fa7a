"""Verification of an SFTP server's host key or certificate."""

import importlib.util
from unittest import mock

import fsspec
import pytest

from registry.store.volume import StoreError, Volume
from tests.conftest import skip_or_fail_in_ci
from tests.registry.hosts.servers import LOOPBACK

AUTHORITY = "@cert-authority 127.0.0.? {authority}"


@pytest.fixture
def read_file(tmp_path):
    """Read from a new server that has a host certificate, with the given lines as `known_hosts`."""
    if not all(map(importlib.util.find_spec, ("asyncssh", "paramiko"))):
        skip_or_fail_in_ci("asyncssh or paramiko is not installed")
    import asyncssh
    import paramiko

    from tests.registry.hosts.sftp_server import SftpServer

    def read_from_server(lines, algorithm="ssh-ed25519", corrupt=False, **certificate_options):
        keys = {
            name: asyncssh.generate_private_key("ssh-ed25519") for name in ("authority", "other", "first")
        }
        keys["host"] = asyncssh.generate_private_key(algorithm)
        options = {"principals": [LOOPBACK]} | certificate_options
        certificate = keys["authority"].generate_host_certificate(keys["host"], "test", **options)
        if corrupt:
            data = certificate.public_data
            certificate.public_data = data[:-1] + bytes([data[-1] ^ 1])
        # A client that ignored the key types in known_hosts would negotiate the Ed25519 key.
        extra_keys = [] if algorithm == "ssh-ed25519" else [keys["first"]]
        with SftpServer(tmp_path, host_keys=[*extra_keys, (keys["host"], certificate)]) as server:
            (server.root / "file").write_bytes(b"content")
            name = f"[{LOOPBACK}]:{server.url.rpartition(':')[2]}"
            fields = {role: key.export_public_key().decode().strip() for role, key in keys.items()}
            text = "\n".join(lines).format(name=name, hashed=paramiko.HostKeys.hash_host(name), **fields)
            (tmp_path / "known_hosts").write_text(text)
            with mock.patch.dict(fsspec.config.conf, sftp=server.settings):
                return Volume(server.url).read("file")

    return read_from_server


@pytest.mark.parametrize(
    "lines",
    [
        ["@cert-authority *.example.org {other}", "{name} {host}"],
        ["@cert-authority * {other}", "{name} {host}"],
        ["@revoked * {other}", "{name} {host}"],
        ["# a comment", "", "truncated ssh-rsa AAAAB", "|1|x|y {other}", "{hashed}  {host} a comment"],
        ["{name} {other}", "{name} {host}"],
        ["@cert-authority {name} {authority}"],
    ],
    ids=" / ".join,
)
def test_a_listed_server_is_accepted(read_file, lines):
    assert read_file(lines) == b"content"


@pytest.mark.parametrize("algorithm", ["ssh-ed25519", "ecdsa-sha2-nistp256", "ssh-rsa"])
@pytest.mark.parametrize("line", ["{name} {host}", AUTHORITY])
def test_each_key_type_is_accepted_directly_or_by_certificate(read_file, line, algorithm):
    assert read_file([line], algorithm) == b"content"


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["{name} {host}", "@revoked * {host}"], "marked @revoked"),
        ([AUTHORITY, "@revoked {name} {host}"], "marked @revoked"),
        ([AUTHORITY, "@revoked * {authority}"], "marked @revoked"),
        (["{name} {other}"], "differs from the one in"),
        (["{name} {authority}"], "differs from the one in"),
        (["example.org {host}"], "is not in"),
        (["@cert-authority * {host}"], "is not in"),
        (["@cert-authority *.example.org {authority}"], "is not in"),
        (["@cert-authority 127.*,!127.0.0.1 {authority}"], "is not in"),
    ],
    ids=str,
)
def test_a_revoked_changed_or_unlisted_key_is_refused(read_file, lines, message):
    with pytest.raises(StoreError, match=message):
        read_file(lines)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"principals": ["example.org"]}, "does not list 127.0.0.1"),
        ({"valid_before": "-1d"}, "has expired"),
        ({"valid_after": "+1d"}, "not yet valid"),
        ({"corrupt": True}, "invalid signature"),
    ],
    ids=str,
)
def test_an_invalid_certificate_is_refused(read_file, options, message):
    with pytest.raises(StoreError, match=message):
        read_file([AUTHORITY], **options)
