import importlib
import os
from pathlib import Path

import pytest

import horovod
from compat_jobs import MPIRUN, run
from horovod.common.options import choose_interface

CHECKS = 'python "$PROGRAMS/horovod_checks.py"'


def test_one_rank_under_horovodrun(check_digits):
    flags = "--fusion-threshold-mb 32 --output-filename 'my logs' --start-timeout 200"
    output = run(f"horovodrun -np 1 {flags} {CHECKS} 1", HOROVOD_CYCLE_TIME=5)
    assert output.count("--fusion-threshold-mb has no counterpart") == 1
    assert output.count("HOROVOD_CYCLE_TIME has no counterpart") == 1
    assert "rank 0 of 1 passed" in Path("my logs/rank.0/stdout").read_text()
    check_digits("horovod")


def test_two_ranks_under_mpirun(check_digits):
    assert run(f"{MPIRUN} -np 2 {CHECKS} 2").count("of 2 passed") == 2
    check_digits("horovod")


def test_four_ranks_on_two_hosts_under_a_wrapper(check_digits):
    Path("wrapper.sh").write_text(f"{CHECKS} 2 && echo the wrapper goes on")
    script = f"""
    test $NETLAB_HOST = 1 || {MPIRUN} --mca plm_rsh_agent $NETLAB_RSH -np 4 -H host0:2,host1:2 \
      -x PATH -x PROGRAMS -x OMP_NUM_THREADS -x NCCL_IB_DISABLE=1 \
      -x NCCL_SOCKET_IFNAME=^lo,docker0 bash wrapper.sh
    """
    output = run(script, hosts=2)
    assert (output.count("of 4 passed"), output.count("the wrapper goes on")) == (4, 4), output
    check_digits("horovod")


def test_horovodrun_hands_several_hosts_to_mpirun():
    Path("hosts").write_text("host0 slots=1  # the first\n\nhost1 slots=2\n")
    script = """
    test $NETLAB_HOST = 1 || horovodrun -np 3 --hostfile hosts \
      --mpi-args="--mca plm_rsh_agent $NETLAB_RSH" \
      bash -c 'echo "$OWN $HOROVOD_RANK.$HOROVOD_LOCAL_RANK"; python "$PROGRAMS/sum_ranks.py"'
    """
    output = run(script, hosts=2, OWN="passed on")
    assert "passed on 2.1" in output
    assert output.count("worker 2 on host1 has 6") == 2


def test_mpirun_reads_the_hostfile_that_horovodrun_writes():
    Path("hosts").write_text("localhost slots=3 port=22\r\n")
    output = run("horovodrun --mpi -np 3 --hostfile hosts printenv HOROVOD_LOCAL_SIZE")
    assert [line[-1] for line in output.splitlines()] == ["3"] * 3, output


def test_run_returns_each_ranks_result(monkeypatch):
    def twice(base, step):
        import torch

        import horovod.torch as hvd

        sums = []
        for _ in range(2):
            hvd.init()
            sums.append(hvd.allreduce(torch.tensor(base + step * hvd.rank()), op=hvd.Sum).item())
            hvd.shutdown()
        return os.environ["HOROVOD_RANK"], sums

    results = horovod.run(twice, args=(10,), kwargs={"step": 3}, np=2, use_gloo=True)
    assert results == [("0", [23, 23]), ("1", [23, 23])]
    with pytest.raises(RuntimeError, match="failed with status 5"):
        horovod.run(os._exit, args=(5,))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("-np 2", "and a command"),
        ("-np 3 -H localhost:2 true", "have 2 slots"),
        ("-np 1 -H localhost:x true", "neither HOST:SLOTS"),
        ("-np 1 --hostfile absent true", "absent"),
    ],
)
def test_horovodrun_names_what_is_wrong(arguments, complaint):
    assert complaint in run(f"horovodrun {arguments}", status=2)


@pytest.mark.parametrize("package", ["byteps", "horovod"])
@pytest.mark.parametrize(
    ("module", "name"), [("tensorflow.keras", "TensorFlow"), ("keras", "Keras"), ("mxnet", "MXNet")]
)
def test_other_frameworks_are_refused_by_name(package, module, name):
    with pytest.raises(ImportError, match=f"does not support.* {name}"):
        importlib.import_module(f"{package}.{module}")


def test_interfaces_are_chosen_as_nccl_does():
    present = ["lo", "docker0", "eth10", "eth1", "ib0"]
    chosen = {"ib,eth": "ib0", "eth1": "eth10", "=eth1": "eth1", "^docker,eth": "ib0", "^lo": ""}
    assert {wish: choose_interface(wish, present) for wish in chosen} == chosen
    with pytest.raises(ValueError, match=r"NCCL_SOCKET_IFNAME=bond matches none.*eth10"):
        choose_interface("bond", present)
