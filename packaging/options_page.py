"""Prints docs/reference/options.md from the installed package's option table."""

import pushmesh

HEAD = """\
# Options

<!-- `make options-page` writes this page from core/base/option_table.cc. Edit that file. -->

Workers, servers and the scheduler take the same options. You can set each one in three ways: as an
argument, `Worker(peer_timeout=10)`; as a variable, `PUSHMESH_PEER_TIMEOUT=10`; or as a flag of the
`pushmesh` command, `--peer-timeout 10`. [configuration.md](configuration.md) says which source wins
and how to write values, and [concepts.md](../guides/concepts.md) defines the terms.

| Option | Default | Meaning |
|---|---|---|
"""


def row(name: str, default: str, meaning: str) -> str:
    cells = [f"`{name}`", f"`{default}`" if default else "", meaning]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"


if __name__ == "__main__":
    rows = (row(option.name, option.default, option.help) for option in pushmesh.options())
    print(HEAD, *rows, sep="", end="")
