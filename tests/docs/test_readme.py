"""The blocks of the README."""

import re
from pathlib import Path

from manual import ROOT


def test_readme(blocks, shell):
    program, command = blocks
    assert program.count("\n") == 10
    Path("job.py").write_text(program)
    assert shell(command).count("[4. 4. 4. 4.]") == 2


def test_demo(blocks, shell):
    [script] = blocks
    output = shell(f'cd "$ROOT"\n{script}', ROOT=ROOT)
    assert len(re.findall(r" (\d+) of \1 results equal", output)) == 2
