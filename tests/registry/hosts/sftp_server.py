"""A temporary SFTP server on the loopback interface, in a thread, with newly generated keys."""

import asyncio
import errno
import json
import os
import threading
from pathlib import Path

import asyncssh

from tests.registry.hosts.servers import LOOPBACK


class SftpServer:
    """Serves only `root`. `settings` authenticates a client without the user's keys or SSH agent."""

    def __init__(self, directory, host_keys=None):
        self._host_keys = host_keys
        self._directory, self.root = Path(directory), Path(directory, "root")
        self._loop, self._connections = asyncio.new_event_loop(), []
        self._thread = threading.Thread(target=self._loop.run_forever)
        self.fails_at = None  # A write at this offset fails with ENOSPC.
        self.has_posix_rename = True

    def __enter__(self):
        self.root.mkdir()
        host_key, user_key = (asyncssh.generate_private_key("ssh-ed25519") for _ in range(2))
        self._thread.start()
        self._listener = self._call(self._listen(host_key, user_key))
        port = self._listener.get_port()
        self.url = f"sftp://runner@{LOOPBACK}:{port}"
        user_key.write_private_key(self._directory / "key")
        (self._directory / "known_hosts").write_text(
            f"[{LOOPBACK}]:{port} {host_key.export_public_key().decode()}"
        )
        self.settings = {
            "key_filename": str(self._directory / "key"),
            "known_hosts": str(self._directory / "known_hosts"),
            "look_for_keys": False,
            "allow_agent": False,
        }
        self.env = {"FSSPEC_SFTP": json.dumps(self.settings)}
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._listener.close)
        self.drop_connections()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def drop_connections(self):
        self._call(self._close_all())

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _listen(self, host_key, user_key):
        return await asyncssh.listen(
            LOOPBACK,
            0,
            server_host_keys=self._host_keys or [host_key],
            authorized_client_keys=asyncssh.import_authorized_keys(user_key.export_public_key().decode()),
            sftp_factory=lambda channel: _FaultInjectingHandler(channel, self),
            acceptor=self._connections.append,
            config=None,
            gss_host=None,
            x509_trusted_certs=None,
            agent_forwarding=False,
        )

    async def _close_all(self):
        while self._connections:
            connection = self._connections.pop()
            connection.close()
            await connection.wait_closed()


class _FaultInjectingHandler(asyncssh.SFTPServer):
    def __init__(self, channel, server):
        super().__init__(channel, chroot=os.fsencode(server.root))
        self._server = server

    def write(self, file, offset, data):
        if offset == self._server.fails_at:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return super().write(file, offset, data)

    def posix_rename(self, old, new):
        if not self._server.has_posix_rename:
            raise asyncssh.SFTPOpUnsupported("Unsupported")
        return super().posix_rename(old, new)
