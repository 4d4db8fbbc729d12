"""Certificate pinning for cameras.

FFmpeg can only verify a certificate's chain, host name and validity period, all of which a camera's
factory certificate may fail. So TLS ends here, and FFmpeg reads plain text from a loopback relay.
"""

import errno
import hashlib
import re
import selectors
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

from peakbox.errors import BadParameter

_DEFAULT_PORTS = {"rtsps": 322, "https": 443}
_BUFFER_BYTES = 65_536  # above the maximum TLS record size, so a read leaves no data buffered


class PinnedCertificate:
    def __init__(self, url: str, fingerprint: str) -> None:
        self._url = urlsplit(url)
        if self._url.scheme not in _DEFAULT_PORTS:
            raise BadParameter("A pinned certificate requires an rtsps or https camera URL.")
        # OpenSSL prints "sha256 Fingerprint=AB:CD:...".
        self._fingerprint = fingerprint.rpartition("=")[2].strip().replace(":", "").lower()
        if not re.fullmatch(r"[0-9a-f]{64}", self._fingerprint):
            raise BadParameter(
                f"Invalid certificate {fingerprint!r}: expected a SHA-256 fingerprint, which has "
                "64 hexadecimal digits."
            )

    @contextmanager
    def open_relay(self, timeout: float) -> Iterator[str]:
        """Verify the camera's certificate, and yield a loopback URL that accepts one connection."""
        with self._connect(timeout) as remote, socket.create_server(("127.0.0.1", 0)) as listener:
            listener.settimeout(timeout)
            userinfo, separator, _ = self._url.netloc.rpartition("@")
            netloc = f"{userinfo}{separator}127.0.0.1:{listener.getsockname()[1]}"
            thread = threading.Thread(target=_relay_data, args=(listener, remote), daemon=True)
            thread.start()
            yield self._url._replace(scheme=self._url.scheme[:-1], netloc=netloc).geturl()
            thread.join(timeout)

    def _connect(self, timeout: float) -> ssl.SSLSocket:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        address = self._url.hostname, self._url.port or _DEFAULT_PORTS[self._url.scheme]
        remote = context.wrap_socket(
            socket.create_connection(address, timeout), server_hostname=self._url.hostname
        )
        actual = hashlib.sha256(remote.getpeercert(binary_form=True) or b"").hexdigest()
        if actual != self._fingerprint:
            remote.close()
            raise OSError(
                errno.EACCES,
                f"its certificate has the SHA-256 fingerprint {actual}, not the pinned one",
            )
        return remote


def _relay_data(listener: socket.socket, remote: ssl.SSLSocket) -> None:
    """Copy data in both directions, until either side closes its connection."""
    with suppress(OSError, ValueError), selectors.DefaultSelector() as selector:
        with listener:
            local, _ = listener.accept()
        with local:
            timeout = remote.gettimeout()
            local.settimeout(timeout)
            selector.register(local, selectors.EVENT_READ, (local, remote))
            selector.register(remote, selectors.EVENT_READ, (remote, local))
            while ready := selector.select(timeout):
                for key, _ in ready:
                    source, destination = key.data
                    source.setblocking(False)  # a TLS record may hold no application data
                    try:
                        data = source.recv(_BUFFER_BYTES)
                    except ssl.SSLWantReadError:
                        continue
                    finally:
                        source.settimeout(timeout)
                    if not data:
                        return
                    destination.sendall(data)
