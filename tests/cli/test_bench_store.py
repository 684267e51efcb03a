"""`pushmesh bench store`: what it does, and never how fast."""

import pytest

STORE = ("bench", "store", "--iterations=4")
OPERATIONS = ["pull", "push", "push_pull"]


@pytest.mark.parametrize(
    ("arguments", "expected", "slots"),
    [
        ("", {"workers": 1, "servers": 1, "transport": "shm", "update": "add"}, 0),
        ("-w3 -s2 --transport tcp --update SGD", {"workers": 3, "update": "sgd"}, 0),
        ("--copies 2", {"servers": 2, "copies": 2}, 0),
        ("--alloc --update adam", {"alloc": True, "update": "adam"}, 2),
    ],
)
def test_reports_are_complete_and_consistent(cli, arguments, expected, slots):
    reports = cli(*STORE, "--rows=5,20k", "--batch=500", "--json", *arguments.split()).reports()
    assert [(each["rows"], each["operation"]) for each in reports] == [
        (rows, operation) for rows in (5, 20480) for operation in OPERATIONS
    ]
    for report in reports:
        assert report.items() >= (expected | {"width": 64, "batch": 500, "iterations": 4}).items()
        assert 0 < report["p50_us"] <= report["p99_us"] <= report["max_us"]
        assert report["ns_per_row"] == pytest.approx(report["p50_us"] * 2, abs=0.01)
    ratio = reports[-1]["memory_ratio"]
    assert ratio == pytest.approx(reports[-1]["bytes"] / (20480 * 256), abs=0.001)
    assert 1 + slots < ratio / reports[-1]["copies"] < 1.25 + slots


def test_without_json_it_prints_a_table(cli):
    result = cli("bench", "store", "--rows=1000", "--width=3", "--seconds=0.01")
    assert result.status == 0
    _, heading, *rows = result.out.split("\n\n")[1].splitlines()
    assert heading.split()[-2:] == ["ns/row", "memory"]
    assert [row.split()[:2] for row in rows] == [["1000", operation] for operation in OPERATIONS]


@pytest.mark.parametrize(
    ("arguments", "status", "complaint"),
    [
        ("--rows=0", 2, "at least one row"),
        ("-s0", 2, "one server"),
        ("-s1 --copies=2", 2, "2 copies need as many servers"),
        ("--update=assign", 2, "adagrad"),
        ("--rows=100000G", 1, "GiB of memory"),
        ("--rows=100k --memory-limit=4M", 1, "memory_limit is 4194304"),
    ],
)
def test_what_cannot_work_is_refused(cli, arguments, status, complaint):
    result = cli(*STORE, *arguments.split())
    assert (result.status, result.out) == (status, "")
    assert complaint in result.err


@pytest.mark.parametrize("fault", ["table push", "table pull"])
def test_wrong_rows_fail_it(cli, faulty_library, fault):
    result = cli(*STORE, "--rows=1000", env={"LD_PRELOAD": str(faulty_library), "FAULT": fault})
    assert (result.status, result.out) == (1, "")
    assert "wrong rows" in result.err
