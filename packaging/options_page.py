"""Prints docs/reference/options.md from the installed package's option table."""

import pushmesh

HEAD = """\
# Options

<!-- `make options-page` writes this page from core/base/option_table.cc. Edit that file. -->

Workers, servers and the scheduler take the same options. `peer_timeout`, for example, is an
argument of that name, the variable `PUSHMESH_PEER_TIMEOUT`, and the flag `--peer-timeout`.
[configuration.md](configuration.md) says which of them wins, and how values are written.

| Option | Default | Meaning |
|---|---|---|
"""


def row(name: str, default: str, meaning: str) -> str:
    cells = [f"`{name}`", f"`{default}`" if default else "", meaning]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"


if __name__ == "__main__":
    rows = (row(option.name, option.default, option.help) for option in pushmesh.options())
    print(HEAD, *rows, sep="", end="")
