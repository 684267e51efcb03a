"""The example and the benchmark of pushmesh.experts."""

import ast
import re
import sys

import tiny_granite
from python_jobs import ROOT, run


def test_the_example_generates_the_tokens_of_one_process(tmp_path):
    example = ROOT / "examples/python/moe.py"
    output = run(sys.executable, example, "--model", tiny_granite.write(tmp_path), timeout=280)
    assert "killing server 0, and adding server 3" in output
    assert "All 72 tokens equal those of the undivided model." in output
    answers = [ast.literal_eval(counts) for counts in re.findall(r"each server: (.*)", output)]
    assert [{1, 2, 3} <= set(counts) for counts in answers] == [True, True]


def test_the_benchmark_reports_each_transport():
    brief = "--kills=1", "--seconds=0.05", "--memory=1"
    output = run(sys.executable, ROOT / "tests/bench/failover.py", *brief)
    assert re.findall(r"^(\w+): .* longest pause [\d.]+ ms", output, re.MULTILINE) == ["shm", "tcp"]
