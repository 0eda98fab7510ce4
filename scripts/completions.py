"""Completion for bash, zsh and fish, from the commands' help."""

import re
from shlex import quote

from scripts.command_help import Help, Manual, Option


def _kind(option: Option) -> str:
    """What an option's value is, by the word that stands for it."""
    if re.fullmatch(r"[a-z0-9]+(\|[a-z0-9]+)+", option.value):
        return "choice"
    kinds = {"DIR": "folder", "FILE": "file", "MODEL": "file", "HOST": "host", "HOST:PORT,..": "host"}
    return kinds.get(option.value, "other")


def _choices(option: Option) -> str:
    return option.value.replace("|", " ")


_BASH = """\
# Completion for caravan(1).

_caravan_offer() {
    local line
    while IFS= read -r line; do COMPREPLY+=("$line"); done < <(compgen "$@" -- "$word")
}

# The shell's own completion of names quotes them.
_caravan_names() {
    compopt -o "$1" 2>/dev/null
}

_caravan() {
    local word=$2 before=$3 index
    COMPREPLY=()
    for ((index = 2; index < COMP_CWORD; index++)); do
        [[ ${COMP_WORDS[index]} == -- ]] || continue
        if [[ ${COMP_WORDS[1]} == @(%(launchers)s) ]] && ((index + 1 == COMP_CWORD)); then
            _caravan_offer -c -W '%(programs)s'
        else
            _caravan_names default
        fi
        return 0
    done
    if ((COMP_CWORD == 1)) || [[ ${COMP_WORDS[1]} == help ]]; then
        _caravan_offer -W '%(commands)s'
        return 0
    fi
    case "${COMP_WORDS[1]} $before" in
%(cases)s
    esac
    return 0
}

complete -F _caravan caravan
"""

# They may be on no PATH but the one that `caravan run` sets.
_PROGRAMS = "llama-bench llama-cli llama-completion llama-embedding llama-perplexity llama-server"


def _bash_cases(command: Help) -> list[str]:
    cases = []
    for option in command.options:
        actions = {
            "choice": f"_caravan_offer -W '{_choices(option)}'",
            "folder": "_caravan_names dirnames",
            "file": "_caravan_names default",
            "host": "_caravan_offer -A hostname",
            "other": ":",
        }
        if option.value:
            patterns = " | ".join(f'"{command.name} {name}"' for name in option.names)
            cases.append(f"    {patterns}) {actions[_kind(option)]} ;;")
    words = [verb.term for verb in command.verbs] + [option.long for option in command.options]
    action = f"_caravan_offer -W '{' '.join(words)}'"
    if command.takes("MODEL"):
        action = f"if [[ $word == -* ]]; then {action}; else _caravan_names default; fi"
    return [*cases, f'    "{command.name} "*) {action} ;;']


def bash(manual: Manual) -> str:
    return _BASH % {
        "launchers": "|".join(command.name for command in manual.commands if command.takes("PROGRAM")),
        "programs": _PROGRAMS,
        "commands": " ".join([*(command.name for command in manual.commands), "--help", "--version"]),
        "cases": "\n".join(case for command in manual.commands for case in _bash_cases(command)),
    }


_ZSH = """\
#compdef caravan

_caravan_program() {
    if [[ $words[1] == -- ]]; then
        shift words
        (( CURRENT-- ))
    fi
    if (( CURRENT == 1 )); then
        _alternative 'programs:llama.cpp program:(%(programs)s)' 'commands:command:_command_names -e'
    else
        _files
    fi
}

_caravan() {
    local -a subcommands=(
%(commands)s
    )
    if (( CURRENT == 2 )) || [[ $words[2] == help ]]; then
        _describe command subcommands
        return
    fi
    shift words
    (( CURRENT-- ))
    case $words[1] in
%(cases)s
    esac
}

_caravan "$@"
"""


def _zsh_text(text: str) -> str:
    return re.sub(r"([][:\\])", r"\\\1", text)


def _zsh_case(command: Help) -> str:
    specifications = []
    for option in command.options:
        actions = {
            "choice": f"({_choices(option)})",
            "folder": "_files -/",
            "file": "_files",
            "host": "_hosts",
        }
        value = f":{_zsh_text(option.value)}:{actions.get(_kind(option), ' ')}" if option.value else ""
        specifications += [f"{name}[{_zsh_text(option.text)}]{value}" for name in option.names]
    if command.verbs:
        specifications.append(f"1:action:({' '.join(verb.term for verb in command.verbs)})")
    if command.takes("MODEL"):
        specifications += ['1:model:_files -g "*.gguf(-.)"', "*:argument:_files"]
    if command.takes("PROGRAM"):
        specifications.append("*::program:_caravan_program")
    listed = "".join(f" \\\n        {quote(specification)}" for specification in specifications)
    return f"    {command.name}) _arguments -S{listed} ;;"


def zsh(manual: Manual) -> str:
    rows = [f"{command.name}:{command.summary}" for command in manual.commands]
    rows += ["--help:show the help", "--version:show the version"]
    return _ZSH % {
        "programs": _PROGRAMS,
        "commands": "\n".join(f"        {quote(row)}" for row in rows),
        "cases": "\n".join(map(_zsh_case, manual.commands)),
    }


_FISH = """\
# Completion for caravan(1).

# Whether this is the command, and no -- has ended its options.
function __caravan_in
    set -l words (commandline -opc)
    test "$words[2]" = $argv[1]; and not contains -- -- $words
end

function __caravan_wants_program
    set -l words (commandline -opc)
    test "$words[2]" = $argv[1]; and test "$words[-1]" = --
end

complete -c caravan -n 'not contains -- -- (commandline -opc)' -f
complete -c caravan -n __fish_use_subcommand -l help -d 'show the help'
complete -c caravan -n __fish_use_subcommand -l version -d 'show the version'
"""


def _fish_lines(command: Help) -> list[str]:
    start = f"complete -c caravan -n '__caravan_in {command.name}'"
    lines = [f"complete -c caravan -n __fish_use_subcommand -a {command.name} -d {quote(command.summary)}"]
    lines += [f"{start} -a {verb.term} -d {quote(verb.text)}" for verb in command.verbs]
    for option in command.options:
        actions = {
            "choice": f" -x -a '{_choices(option)}'",
            "folder": " -x -a '(__fish_complete_directories)'",
            "file": " -r -F",
            "host": " -x -a '(__fish_print_hostnames)'",
            "other": " -x" if option.value else "",
        }
        short = f" -s {option.short[1:]}" if option.short else ""
        lines.append(f"{start}{short} -l {option.long[2:]}{actions[_kind(option)]} -d {quote(option.text)}")
    if command.takes("MODEL"):
        lines.append(f"{start} -F")
    if command.takes("PROGRAM"):
        programs = f"'{_PROGRAMS} (__fish_complete_command)'"
        lines.append(f"complete -c caravan -n '__caravan_wants_program {command.name}' -f -a {programs}")
    return lines


def fish(manual: Manual) -> str:
    return _FISH + "".join(f"{line}\n" for command in manual.commands for line in _fish_lines(command))
