"""What horovodrun makes of hostfiles, configuration files and flags. Nothing is started."""

import os
import sys
from pathlib import Path

import pytest

from compat_jobs import environment
from horovod.common.options import options
from horovod.runner import launch
from pushmesh_compat import variables


@pytest.fixture
def horovodrun(monkeypatch):
    """Returns the command that it would become."""
    commands = []
    monkeypatch.setattr(launch, "become", commands.append)
    monkeypatch.setattr(os, "environ", environment())
    monkeypatch.setattr(variables, "_said", set())

    def call(arguments):
        monkeypatch.setattr(sys, "argv", ["horovodrun", *arguments.split(), "true"])
        launch.run_commandline()
        return commands[-1]

    return call


def hosts_given(command):
    flag, value = command[5:7]
    return value if flag == "-H" else Path(value).read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_hostfiles_as_editors_save_them(horovodrun, encoding, newline):
    Path("hosts").write_text("a slots=2 \n\n# Zoë's\n\tb\tslots=1", encoding, newline=newline)
    assert hosts_given(horovodrun("-np 3 --hostfile hosts")) == "a:2,b:1"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a slots = 2\nb.example.org:1", "a:2,b.example.org:1"),
        ("a slots=2 max_slots=4\nb max-slots=3", "a:2,b:3"),
        ("a count=1\nb cpu=1 cpu_max=1\nc gpus=1", "a:1,b:1,c:1"),
        ("a\nb\na", "a:2,b:1"),
        ("a slots=2\na slots=2\nb slots=0", "a:4"),
        ("/* c\nd # */ a /* e */ slots=3 // f /*\nb", "a:3,b:1"),
        ("me@10.0.0.1 slots=2\nb slots=1 user-name=you", "me@10.0.0.1:2,you@b:1"),
        ("a slots=3\nb slots=3\n^b", "a:3"),
        ("rank 0=a slot=0:1\nrank 1 = b slot=1\nrank 2=a slot=2", "a:2,b:1"),
        # What mpirun takes only from a file.
        ("a\r\nb slots=1", "a\nb slots=1\n"),
        ("a slots=3 port=2222", "a slots=3 port=2222\n"),
        ("fd00::1 slots=3", "fd00::1 slots=3\n"),
        ("+n0 slots=1\n+e:1\n+e:1", "+n0 slots=1\n+e:1\n+e:1\n"),
    ],
)
def test_hostfiles_of_horovod_and_open_mpi(horovodrun, text, expected):
    Path("hosts").write_text(text)
    assert hosts_given(horovodrun("-np 3 --hostfile hosts")) == expected


def test_a_stray_word_in_a_hostfile_is_reported(horovodrun, capsys):
    Path("hosts").write_text("a 4")
    assert hosts_given(horovodrun("-np 1 --hostfile hosts")) == "a:1"
    assert "hosts, line 1: '4' is ignored" in capsys.readouterr().err


def test_a_configuration_file_and_the_flags_that_override_it(horovodrun, capsys):
    text = """
    controller: MPI
    params: {fusion_threshold_mb: 32}
    timeline:
      filename: étapes.json
    stall_check: {enabled: false, shutdown_time_seconds: 240}
    library_options: {gloo_timeout_seconds: 60}
    logging: {level: INFO}
    autotune:
    """
    Path("job.yaml").write_text(text, "utf-16", newline="\r\n")
    flags = "--gloo --stall-check --log-level=ERROR --tcp"
    assert horovodrun(f"-np 1 {flags} --config-file job.yaml")[0] == sys.executable
    expected = {"log_level": "error", "peer_timeout": 60, "timeout": 240, "rdma_devices": "none"}
    assert options() == expected

    assert horovodrun("-np 1 --config-file job.yaml")[0] == "mpirun"
    assert options() == expected | {"log_level": "info", "timeout": "never"}
    assert os.environ["HOROVOD_TIMELINE"] == "étapes.json"
    (report,) = capsys.readouterr().err.splitlines()
    assert "params.fusion_threshold_mb in job.yaml has no counterpart" in report


@pytest.mark.parametrize(
    ("flag", "text", "complaint"),
    [
        ("--hostfile", "# none", "have 0 slots"),
        ("--hostfile", "/*\n*/\na slots=two", "line 3: 'slots=two' is not slots=NUMBER"),
        ("--hostfile", "a slots 2", "'slots' is not slots=NUMBER"),
        ("--hostfile", "a slots=2 count=2", "slots is given twice"),
        ("--hostfile", "a slots=2 max_slots=1", "max_slots=1 is less than slots=2"),
        ("--hostfile", "a slots=2 gpus=2", "'gpus' is none of"),
        ("--hostfile", "-oProxyCommand=x", "neither HOST:SLOTS"),
        ("--config-file", "timeline:\n\tfilename: x", "line 2"),
        ("--config-file", "- timeline", "expected sections"),
        ("--config-file", "timeline: x.json", "timeline must be indented lines"),
        ("--config-file", "controller: nccl", "controller must be gloo or mpi, not 'nccl'"),
        ("--config-file", "logging: {level: loud}", "logging.level must be trace or"),
        ("--config-file", "stall_check: {shutdown_time_seconds: -1}", "must be whole seconds"),
    ],
)
def test_a_faulty_file_is_refused_with_the_cause(horovodrun, capsys, flag, text, complaint):
    Path("given").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        horovodrun(f"-np 1 {flag} given")
    assert complaint in capsys.readouterr().err
