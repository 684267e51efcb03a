"""Reads the files in scenarios/. README.md gives their syntax."""

import itertools
import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from string import Template

from values import encode, resembles, text_of

FOLDER = Path(__file__).parent / "scenarios"

_WORD = re.compile(r'(?:"[^"]*"|\[[^\]]*\]|\S)+')
_WHOLE_TENSORS = {"push", "result"}  # Other answers have only a tensor's memory.
_DEFAULTS = {
    **{verb: {} for verb in ("about", "wait_any", "hold_stream", "scheduler", "worker", "server")},
    **{f"table_{verb}": {"on": "table"} for verb in ("push", "pull", "push_pull", "assign")},
    **{f"table_{verb}": {"on": "table"} for verb in ("leave", "query", "describe")},
    "set_learning_rate": {"on": "table"},
    "open_table": {"on": "node", "as": "table"},
    **{verb: {"on": "request"} for verb in ("respond", "echo", "fail")},
    **{verb: {"on": "op"} for verb in ("wait", "await", "done", "cancel")},
    **{verb: {"on": "op"} for verb in ("start", "start_and_wait")},
    "receive": {"on": "node", "as": "request"},
    "respond_and_receive": {"on": "node", "request": "request", "as": "request"},
}


def _shortened(text):
    return re.sub(r"(x[0-9a-f]{96})[0-9a-f]+", r"\1...", text)


@dataclass(frozen=True)
class Step:
    """One command of one node, and what its answer must be."""

    place: str
    node: str
    verb: str
    arguments: dict[str, str]
    outcome: str = "ok"
    exact: dict[str, str] = field(default_factory=dict)
    patterns: dict[str, str] = field(default_factory=dict)

    def command(self):
        return " ".join([self.verb, *(f"{key}={value}" for key, value in self.arguments.items())])

    def objection(self, answer):
        """What is wrong with a driver's answer, if anything."""
        outcome, *words = answer.split(" ")
        got = dict(word.partition("=")[::2] for word in words)
        if "message" in got:
            got["message"] = text_of(got["message"])
        wrong = [f"{key}={value}" for key, value in self.exact.items() if got.get(key) != value]
        wrong += [
            f"{key}~{pattern}"
            for key, pattern in self.patterns.items()
            if key not in got or not resembles(got[key], pattern)
        ]
        if outcome == self.outcome and not wrong:
            return None
        shown = " ".join(f"{key}={value}" for key, value in got.items())
        return _shortened(
            f"{self.command()}\n  expected {self.outcome} {' '.join(wrong)}"
            f"\n  got      {outcome} {shown}"
        )


@dataclass
class Scenario:
    """Each phase begins when the one before has ended on all nodes."""

    name: str
    phases: list[list[Step]]


@dataclass
class Job:
    name: str
    mix: str
    options: dict[str, str]
    scenarios: list[Scenario] = field(default_factory=list)

    def nodes(self):
        counts = {"w": self.options["workers"], "s": self.options["servers"]}
        return [f"{role}{rank}" for role, count in counts.items() for rank in range(int(count))]


def _step(place, node, text):
    call, _, answer = Template(text).safe_substitute(rank=node[1:]).partition(" -> ")
    verb, *words = _WORD.findall(call)
    arguments = dict(_DEFAULTS.get(verb, {"on": "node"}))
    arguments |= {key: encode(value, True) for key, value in (w.split("=", 1) for w in words)}
    words, outcome, exact, patterns = _WORD.findall(answer), "ok", {}, {}
    if words[:1] == ["error"]:
        outcome, exact["code"], words = "error", words[1], words[2:]
    for word in words:
        key, sign, value = re.split("([=~])", word, maxsplit=1)
        if sign == "=":
            exact[key] = encode(value, key in _WHOLE_TENSORS)
        else:
            patterns[key] = value.strip('"')
    return Step(place, node, verb, arguments, outcome, exact, patterns)


def _phases(job, lines, variables):
    phases = [[]]
    for place, line in lines:
        if line == "--":
            phases.append([])
            continue
        who, text = Template(line).safe_substitute(variables).split(maxsplit=1)
        nodes = [node for node in job.nodes() if {node, node[0] + "*"} & set(who.split(","))]
        try:
            if not nodes:
                raise ValueError(f"the job has no {who}")
            phases[-1] += [_step(place, node, text) for node in nodes]
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{place}: {error!r}") from error
    return phases


def _scenarios(job, name, lines):
    """One for each combination of the values of its `for` lines."""
    choices = []
    while lines[0][1].startswith("for "):
        _, names, _, *values = lines.pop(0)[1].split()
        keys = names.split(":")
        choices.append([[*zip(keys, v.split(":", len(keys) - 1), strict=True)] for v in values])
    for choice in itertools.product(*choices):
        variables = dict(itertools.chain(*choice))
        title = Template(name).substitute(variables)
        yield Scenario(title, _phases(job, lines, variables))


def parse(text, source):
    blocks = []  # Each is a `job` or `scenario` line, and the lines under it.
    for number, line in enumerate(text.splitlines(), 1):
        if not line.strip() or line.startswith("#"):
            continue
        if line.startswith(("job ", "scenario ")):
            blocks.append((line, []))
        elif line.startswith(" "):
            place, start = blocks[-1][1].pop()
            blocks[-1][1].append((place, f"{start} {line.strip()}"))
        else:
            blocks[-1][1].append((f"{source}:{number}", line))
    jobs = []
    for heading, lines in blocks:
        kind, rest = heading.split(maxsplit=1)
        if kind == "job":
            name, mix, *options = rest.split()
            jobs.append(Job(name, mix, dict(option.split("=") for option in options)))
        else:
            jobs[-1].scenarios += _scenarios(jobs[-1], rest, lines)
    return jobs


@cache
def all_jobs():
    paths = sorted(FOLDER.glob("*.txt"))
    return [job for path in paths for job in parse(path.read_text("utf-8"), path.name)]
