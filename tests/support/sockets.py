"""Stand-ins on the loopback interface: a relay in front of a worker, and servers that are not workers."""

import socket
import struct
import threading
from contextlib import contextmanager, suppress

HOST = "127.0.0.1"


class Listener:
    """Calls `serve` with each connection, on a thread of its own, until the lab closes."""

    def __init__(self, lab, serve):
        self._socket = socket.create_server((HOST, 0))
        self.address = f"{HOST}:{self._socket.getsockname()[1]}"
        lab.cleanup.enter_context(self._socket)
        lab.cleanup.callback(self._socket.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=self._accept, args=[serve], daemon=True).start()

    def _accept(self, serve):
        def attend(connection):
            with connection, suppress(OSError):
                serve(connection)

        with suppress(OSError):
            while True:
                threading.Thread(target=attend, args=[self._socket.accept()[0]], daemon=True).start()


class Relay(Listener):
    """Passes on pieces of at most `piece_bytes`, and records each direction of each connection.

    A direction that has passed `stall_bytes` waits there for the first cut.
    """

    def __init__(self, lab, worker, piece_bytes=65536, stall_bytes=None):
        self._port, self._piece_bytes, self._stall_bytes = worker.port, piece_bytes, stall_bytes
        self._was_cut = threading.Event()
        self.recordings = []
        self._pairs, self._is_cut = set(), False
        super().__init__(lab, self._serve)

    @contextmanager
    def cut(self, *, by_reset):
        """Ends every connection, with a reset or in good order, and meanwhile hangs up on new ones."""
        self._is_cut = True
        for pair in list(self._pairs):
            for connection in pair:
                with suppress(OSError):
                    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", by_reset, 0))
                    connection.shutdown(socket.SHUT_RD if by_reset else socket.SHUT_RDWR)
        self._was_cut.set()
        try:
            yield
        finally:
            self._is_cut = False

    def _serve(self, near):
        if self._is_cut:
            return
        with socket.create_connection((HOST, self._port)) as far:
            self._pairs.add((near, far))
            back = threading.Thread(target=self._pump, args=[far, near], daemon=True)
            back.start()
            self._pump(near, far)
            back.join()
            self._pairs.remove((near, far))

    def _pump(self, source, target):
        self.recordings.append(recording := bytearray())
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (piece := source.recv(self._piece_bytes)) and not self._is_cut:
                recording += piece
                target.sendall(piece)
                if self._stall_bytes and len(recording) > self._stall_bytes:
                    self._was_cut.wait()
        with suppress(OSError):
            if not self._is_cut:
                target.shutdown(socket.SHUT_WR)


def closed_address(lab):
    """A port that refuses connections, and that no other test can take meanwhile."""
    reserved = lab.cleanup.enter_context(socket.socket())
    reserved.bind((HOST, 0))
    return f"{HOST}:{reserved.getsockname()[1]}"


def exchange(worker, request):
    """Sends bytes to a worker, and returns all that it says before it hangs up."""
    answer = b""
    with socket.create_connection((HOST, worker.port), timeout=30) as connection, suppress(ConnectionError):
        connection.sendall(request)
        while piece := connection.recv(4096):
            answer += piece
    return answer
