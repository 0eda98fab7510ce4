"""caravan(1), from the commands' help and the table of variables in docs/usage.md."""

import re
from datetime import date

from scripts.command_help import Entry, Help, Manual


def _roff(text: str) -> str:
    """Text with `code` in bold, and without what roff would take for a request."""
    text = text.replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq").replace("~", r"\(ti")
    text = re.sub(r"`([^`]*)`", r"\\fB\1\\fR", text)
    text = re.sub(r"[^\x00-\x7f]", lambda match: rf"\[u{ord(match[0]):04X}]", text)
    return re.sub(r"^\.", r"\\&.", text, flags=re.MULTILINE)


def _list(entries: list[Entry]) -> list[str]:
    return [
        line for entry in entries for line in (".TP", _roff(f"`{entry.term}`"), _roff(entry.text)) if line
    ]


def _lines(lines: list[str]) -> list[str]:
    return [".nf", *map(_roff, lines), ".fi"]


def _body(help: Help) -> list[str]:
    lines = []
    for block in help.blocks:
        if isinstance(block, list):
            lines += _list(block)
        else:
            # A line that starts a sentence may follow a command, which has no full stop.
            lines += [".PP", re.sub(r"\n(?=[A-Z])", "\n.br\n", _roff(block))]
    return lines


def _variables(usage_page: str) -> list[Entry]:
    section = usage_page.partition("\n## Environment\n")[2].partition("\n## ")[0]
    section = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", section)
    rows = re.findall(r"^\| (`.*?) \| (.*) \|$", section, flags=re.MULTILINE)
    return [Entry(name.replace("`", ""), text.replace(r"\|", "|")) for name, text in rows]


def render(manual: Manual, usage_page: str) -> str:
    lines = [f'.TH CARAVAN 1 {date.today()} "{manual.version}"', ".nh", ".ad l"]
    lines += [".SH NAME", r"caravan \- run one language model across several machines"]
    lines += [".SH SYNOPSIS", *_lines([line for command in manual.commands for line in command.usage])]
    lines += [".SH DESCRIPTION", *_body(manual.overview)[1:], ".SH COMMANDS"]
    for command in manual.commands:
        lines += [f".SS {command.name}", *_lines(command.usage), *_body(command)]
    lines += [".SH ENVIRONMENT", *_list(_variables(usage_page))]
    lines += [
        ".SH SEE ALSO",
        _roff("The pages in `share/doc/caravan/docs`, below the prefix of this installation."),
    ]
    return "\n".join(lines) + "\n"
