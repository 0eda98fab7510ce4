"""Upstream's own RPC client, unmodified, on Caravan's workers."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from bench.server import HOST, Server, serving
from bench.setups import UpstreamRpc
from tools.network import Host
from tools.process import listening_address
from tools.programs import CARAVAN, Command


@dataclass(frozen=True, kw_only=True)
class StockClient(UpstreamRpc):
    server: str = ""

    @property
    def name(self) -> str:
        return f"Caravan x{self.workers}, stock client"

    @contextmanager
    def _worker(
        self, prefix: Command, host: Host | None, cache: str, env: Mapping[str, str]
    ) -> Iterator[Server]:
        options = (
            f"-H {host.address if host else HOST} -p 0 -d CPU -t {self.threads} --no-cache --stock-clients"
        )
        command = [*prefix, CARAVAN, "worker", *options.split()]
        with (
            tempfile.TemporaryDirectory() as home,
            serving(command, {**env, "CARAVAN_HOME": home}, listening_address) as server,
        ):
            yield server
