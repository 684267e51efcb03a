from pathlib import Path


def test_experts(blocks, shell):
    program, command = blocks
    Path("layer.py").write_text(program)
    output = shell(command)
    assert "[2.   2.   2.   2.  ]" in output
    assert "[4.25 4.25 4.25 4.25]" in output
