"""Strangers who keep connecting to a worker cost it little, and keep nobody out."""

import re
import sys
import time

from tests.support.faults import holdings
from tests.support.privileged import make_network, worker_on
from tools.process import poll

PLACES = 32

# Opens a thousand connections a second to each port, for a minute at most, and says nothing on them.
CROWD = """
import collections, socket, sys, time
host, *ports = sys.argv[1:]
held, end = collections.deque(maxlen=200), time.monotonic() + 60
while time.monotonic() < end:
    for port in ports:
        held.append(caller := socket.socket())
        caller.setblocking(False)
        caller.connect_ex((host, int(port)))
    time.sleep(0.001)
"""

# So slow that the crowd fills the lobby several times over meanwhile.
SLOW_SCRAPER = """
import socket, sys, time
with socket.create_connection((sys.argv[1], 9100)) as connection:
    time.sleep(0.5)
    connection.sendall(b"GET /metrics HTTP/1.0\\r\\n\\r\\n")
    print(connection.makefile().read())
"""


def threads_of(worker):
    return holdings(worker.process.pid)[1]


def most_threads_for_a_while(worker):
    return max(time.sleep(0.01) or threads_of(worker) for _ in range(20))


def test_a_stream_of_silent_connections_keeps_no_distant_client_out(lab):
    network = make_network(lab, 3, delay_ms=40)
    here, there, next_door = network.hosts
    worker = worker_on(lab, there, "--metrics", "0.0.0.0:9100")
    at_rest = holdings(worker.process.pid)
    crowd = lab.start([sys.executable, "-c", CROWD, there.address, worker.port, 9100], prefix=next_door.enter)
    assert poll(lambda: threads_of(worker) >= 2 * PLACES)

    for _ in range(2):
        result = lab.attempt([worker], "llama-cli", "--list-devices", prefix=here.enter)
        assert (result.status, "RPC0" in result.output) == (0, True), result.log
    page = lab.execute([sys.executable, "-c", SLOW_SCRAPER, there.address], prefix=here.enter).output
    assert int(re.search(r"^caravan_connections_cut_total (\d+)", page, re.MULTILINE)[1]) > 10 * PLACES
    # Threads that have left the lobby count too, until they are gone.
    assert poll(lambda: most_threads_for_a_while(worker) <= at_rest[1] + 4 * PLACES + 8, 5)
    assert crowd.popen.poll() is None

    crowd.stop()
    assert poll(lambda: holdings(worker.process.pid) == at_rest)
    assert "refused" not in worker.log()
