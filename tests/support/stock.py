"""As much of a stock llama.cpp client as it takes to start a session and hold memory."""

import socket
import struct

from tests.support.sockets import HOST

ALLOCATE, RELEASE, COMPUTE, MEMORY, HELLO, DEVICE_COUNT = 0, 4, 10, 11, 14, 15
MIB = 1 << 20


def request(command, body=b""):
    return struct.pack("<BQ", command, len(body)) + body


class StockClient:
    def __init__(self, worker):
        self.socket = socket.create_connection((HOST, worker.port), timeout=30)
        self.stream = self.socket.makefile("rb")
        self.version = ".".join(map(str, self.ask(HELLO, bytes(24))[:3]))

    def close(self):
        self.stream.close()
        self.socket.close()

    def receive(self, size):
        received = self.stream.read(size)
        if len(received) < size:
            raise ConnectionError
        return received

    def ask(self, command, body=b""):
        self.socket.sendall(request(command, body))
        return self.receive(*struct.unpack("<Q", self.receive(8)))

    def allocate(self, size):
        return struct.unpack("<QQ", self.ask(ALLOCATE, struct.pack("<IQ", 0, size)))[0]

    def free_mib(self):
        return struct.unpack("<QQ", self.ask(MEMORY, bytes(4)))[0] // MIB
