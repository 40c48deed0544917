"""A way from this machine's loopback to a private cluster's gpupowerd."""

import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rig.cluster import SERVER_PORT, Cluster


def _copy(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)


@contextmanager
def relay(cluster: Cluster) -> Iterator[str]:
    """Gives the URL, which has the server's usual port if that is free."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with cluster.sandbox.network():
                inner = socket.socket()
            with inner, suppress(ConnectionError):
                inner.connect(("127.0.0.1", SERVER_PORT))
                threading.Thread(target=_copy, args=(self.request, inner), daemon=True).start()
                _copy(inner, self.request)

    class Server(socketserver.ThreadingTCPServer):
        allow_reuse_address = True
        daemon_threads = True
        request_queue_size = 64

    try:
        server = Server(("127.0.0.1", SERVER_PORT), Handler)
    except OSError:
        server = Server(("127.0.0.1", 0), Handler)
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
