"""Reads what `caravan --help` and `caravan COMMAND --help` print, for the man page and the completions.

A help text is paragraphs. The first is the usage. A line that is indented by two spaces is an entry: an
option, a verb or an example, and after a gap of two spaces what it does. Lines that are indented further go
on with it.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from tools.programs import run

_ENTRY = re.compile(r"  (\S.*?)(?:  +(.*))?")
# An option that fills its column leaves a gap of one.
_CROWDED_ENTRY = re.compile(r"  (--[\w-]+ [^a-z ]+) (\S.*)")
_OPTION = re.compile(r"(?:(-\w), )?(--[\w-]+)(?: (\S+))?")
_OPTION_IN_USAGE = re.compile(r"\[(--\w[\w-]*(?: [^ \]]+)?)")


@dataclass(frozen=True)
class Entry:
    term: str
    text: str


@dataclass(frozen=True)
class Option:
    short: str
    long: str
    value: str
    text: str

    @property
    def names(self) -> list[str]:
        return [name for name in (self.short, self.long) if name]


@dataclass(frozen=True)
class Help:
    name: str
    summary: str
    usage: list[str]
    blocks: list[str | list[Entry]]

    @property
    def entries(self) -> list[Entry]:
        return [entry for block in self.blocks if isinstance(block, list) for entry in block]

    @property
    def verbs(self) -> list[Entry]:
        return [entry for entry in self.entries if re.fullmatch(r"[a-z]+", entry.term)]

    @property
    def options(self) -> list[Option]:
        mentioned = [Entry(term, "") for term in _OPTION_IN_USAGE.findall(" ".join(self.usage))]
        options: dict[str, Option] = {}
        for entry in [*self.entries, *mentioned, Entry("-h, --help", "show the help")]:
            if match := _OPTION.fullmatch(entry.term):
                options.setdefault(match[2], Option(match[1] or "", match[2], match[3] or "", entry.text))
        return list(options.values())

    def takes(self, operand: str) -> bool:
        return operand in " ".join(self.usage).split()


@dataclass(frozen=True)
class Manual:
    version: str
    overview: Help
    commands: list[Help]


def _entries(paragraph: str) -> list[Entry]:
    entries: list[Entry] = []
    for line in paragraph.splitlines():
        if match := _CROWDED_ENTRY.fullmatch(line) or _ENTRY.fullmatch(line):
            entries.append(Entry(match[1], match[2] or ""))
        else:
            entries[-1] = Entry(entries[-1].term, f"{entries[-1].text} {line.strip()}".strip())
    return entries


def parse(name: str, summary: str, text: str) -> Help:
    usage, *paragraphs = text.strip().split("\n\n")
    blocks: list[str | list[Entry]] = []
    for paragraph in paragraphs:
        # Entries may follow a line that introduces them.
        prose, indent, rest = f"\n{paragraph}".partition("\n  ")
        blocks += [block for block in (prose.strip(), _entries(f"  {rest}") if indent else []) if block]
    return Help(name, summary, [line.strip() for line in usage.removeprefix("usage:").splitlines()], blocks)


def read(caravan: Path) -> Manual:
    overview = parse("", "", run([caravan, "--help"]).stdout)
    commands = [
        parse(verb.term, verb.text, run([caravan, verb.term, "--help"]).stdout) for verb in overview.verbs
    ]
    return Manual(run([caravan, "--version"]).stdout.splitlines()[0], overview, commands)
