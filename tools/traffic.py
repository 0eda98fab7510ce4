"""What a client or a worker sent, read from its log under GGML_RPC_DEBUG=1."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

DEBUG = {"GGML_RPC_DEBUG": "1"}


class Message(NamedTuple):
    to: str  # a worker's address, "the client" or "a peer"
    type: str
    size: int


@dataclass(frozen=True)
class Traffic:
    log: str

    def messages(self, *types: str, to: str | None = None) -> list[Message]:
        """Those of the given types, or of any."""
        found = re.findall(r"caravan: to (.+): ([A-Z_]+), (\d+) bytes", self.log)
        sent = (Message(target, kind, int(size)) for target, kind, size in found)
        return [one for one in sent if (not types or one.type in types) and to in (None, one.to)]

    def size(self, *types: str, to: str | None = None) -> int:
        return sum(message.size for message in self.messages(*types, to=to))

    @property
    def flushes(self) -> Counter[str]:
        return Counter(re.findall(r"caravan: flush to (.+)", self.log))

    @property
    def waits(self) -> int:
        return self.log.count("caravan: waiting for ")

    @property
    def round_trips(self) -> int:
        """Waits with nothing sent between them are for replies that travel at the same time."""
        events = re.findall(r"caravan: (to|waiting) ", self.log)
        return list(pairwise(events)).count(("to", "waiting"))
