"""The blocks about exchanges, services, experts, endpoints and weights."""

import re
from pathlib import Path

import pytest

from fragments import execute
from free_ports import free_address


@pytest.mark.parametrize("variant", ["blocking", "overlapped", "prepared"])
def test_attention_ffn(blocks, shell, variant):
    program, command, printed, overlapped, prepared = blocks
    forward = {
        "blocking": "",
        "overlapped": overlapped,
        "prepared": prepared + "forward = lambda worker, x: prepare_forward(worker, 8, 16)(x)\n",
    }[variant]
    definitions, main = re.split(r"(?m)^(?=if os.environ)", program)
    Path("split.py").write_text(definitions + forward + main)
    assert sorted(shell(command).splitlines()) == printed.splitlines()


def test_experts(blocks, shell):
    program, command, printed = blocks
    Path("layer.py").write_text(program)
    assert shell(command) == printed


def test_service(blocks, shell):
    program, script = blocks
    Path("service.py").write_text(program)
    output = shell(script.replace("127.0.0.1:7100", free_address()))
    assert re.findall(r"server (.) answers \[2. 2.\]", output) == ["0", "0", "1"]


def test_kv_cache(blocks, shell):
    program, command, printed = blocks
    Path("kv.py").write_text(program)
    assert shell(command) == printed


def test_publish_weights(blocks, capsys):
    [program] = blocks
    execute(program)
    assert capsys.readouterr().out == "1 True\n2 True\n"


def test_weight_slices(blocks, monkeypatch):
    import torch

    from pushmesh.torch import WeightPublisher

    [fragment] = blocks
    monkeypatch.setenv("PUSHMESH_INTERFACE", "lo")
    gate, up, down = torch.rand(6, 4), torch.rand(6, 4), torch.rand(4, 6)
    shards = {"gate_up": torch.zeros(6, 4), "down": torch.zeros(4, 3)}
    with WeightPublisher() as publisher:
        publisher.publish({"gate.weight": gate, "up.weight": up, "down.weight": down})
        given = {"address": publisher.address, "rank": 1, "size": 2, "tp_group": None}
        execute(fragment, **given, **shards)["subscriber"].close()
    assert torch.equal(shards["gate_up"], torch.cat([gate[3:], up[3:]]))
    assert torch.equal(shards["down"], down[:, 3:])


def test_nixl(blocks, monkeypatch):
    [program] = blocks
    monkeypatch.setenv("PUSHMESH_INTERFACE", "lo")
    names = execute(program)
    assert names["copy"].sum() == 1024
    assert names["prefill"].get_new_notifs() == {"decode": [b"done"]}
