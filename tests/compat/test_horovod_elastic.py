"""Elastic Horovod. Most workers are forks of the test process, which has imported torch once."""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import torch._dynamo  # Or each worker would import it for its first optimizer.

import horovod
import horovod.torch as hvd
import pushmesh
from compat_jobs import run, started
from horovod.common.exceptions import HostsUpdatedInterrupt
from horovod.runner import launch
from horovod.torch.elastic import state as states

DEADLINE = 120
KILLED = -signal.SIGKILL

fork = multiprocessing.get_context("fork")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def run_workers(body, founders, statuses, newcomers=(), newcomer=None, **variables):
    """Runs `body()` as a launcher would, and in a further process at each event of `newcomers`."""
    address, addresses = fork.Pipe()

    def schedule():
        size = {"workers": founders, "max_workers": 32}
        with pushmesh.Scheduler(scheduler="127.0.0.1:0", **size) as scheduler:
            addresses.send(scheduler.address)
            signal.pause()

    def work(event, place):
        assert event is None or event.wait(DEADLINE)
        own = {"HOROVOD_ELASTIC": 1, "PUSHMESH_SCHEDULER": at, "PUSHMESH_PEER_TIMEOUT": DEADLINE}
        os.environ.update({name: str(each) for name, each in (own | place | variables).items()})
        torch.set_num_threads(1)
        hvd.init()
        try:
            body()
        finally:
            hvd.basics.session.stop()  # multiprocessing runs no exit handlers.

    processes = [fork.Process(target=schedule)]
    try:
        processes[0].start()
        assert address.poll(DEADLINE)
        at = address.recv()
        launches = [(None, {"RANK": rank, "WORLD_SIZE": founders}) for rank in range(founders)]
        launches += [
            (event, {"RANK": 0, "WORLD_SIZE": 1, **(newcomer or {})}) for event in newcomers
        ]
        for arguments in launches:
            processes.append(fork.Process(target=work, args=arguments))
            processes[-1].start()
        deadline = time.monotonic() + DEADLINE
        for process in processes[1:]:
            process.join(max(deadline - time.monotonic(), 0))
        assert sorted((each.exitcode for each in processes[1:]), key=str) == statuses
    finally:
        for process in processes:
            process.kill()
            process.join()


def commit_until_interrupted(state):
    while True:
        state.commit()
        time.sleep(0.01)


def test_horovodrun_replaces_and_removes_workers():
    Path("hosts").write_text("localhost\nelsewhere:2\n")
    flags = "--host-discovery-script 'cat hosts' --slots-per-host 3 --blacklist-cooldown-range 1 2"
    # One process fails before it has joined.
    command = """bash -c 'test $HOROVOD_RANK = 2 && mkdir once && exit 3
        exec python "$PROGRAMS/horovod_elastic.py"'"""
    output = run(f"horovodrun -np 3 --min-np 2 --output-filename logs {flags} {command}")
    assert "elsewhere is ignored" in output
    assert "worker 2 failed with status 3" in output
    assert "worker 0 failed with status 137" in output
    assert "[worker 1] reset to rank 0 of 2" in output
    assert "[worker 1] rank 0 of 2 passed" in output
    assert "[worker 0] rank 1 of 2 passed" in output
    assert Path("logs/rank.0/stdout").read_text().count("started") == 2


def test_ranks_follow_seniority_in_every_collective():
    shrunk = fork.Event()

    def body():
        model = torch.nn.Linear(1, 1, bias=False)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1))
        pair = hvd.add_process_set([0, 1])
        first_rank = hvd.rank()

        @hvd.elastic.run
        def train(state):
            if not shrunk.is_set() and hvd.size() == 3:
                hvd.barrier()
                if hvd.rank() == 0:
                    die()
                hvd.barrier()
            if hvd.size() == 2:
                assert pair.size() == 2
                state.first_ranks = hvd.allgather_object(first_rank)
                shrunk.set()
                commit_until_interrupted(state)

        state = hvd.elastic.TorchState(model, optimizer, first_ranks=None)
        train(state)
        assert state.first_ranks == [1, 2]
        rank, own = hvd.rank(), torch.tensor([hvd.rank()])
        # The newcomer has the local rank, and so the GPU, of the one that it replaces.
        assert hvd.allgather_object(hvd.local_rank()) == [1, 2, 0]
        assert hvd.allgather(own).tolist() == [0, 1, 2]
        assert hvd.broadcast(own, 2).item() == hvd.broadcast_object(rank, 2) == 2
        assert hvd.alltoall(torch.arange(3) + 10 * rank).tolist() == [rank, 10 + rank, 20 + rank]
        assert hvd.reducescatter(torch.arange(3.0)).item() == rank
        assert rank == 2 or hvd.allgather(own, process_set=pair).tolist() == [0, 1]
        if rank == 2:
            (3 * model.weight).sum().backward()
            assert model.weight.grad.item() == 1
        assert hvd.join() == 2
        with pytest.raises(ValueError, match="ranks are 0 to 2"):
            hvd.broadcast(own, 3)

    run_workers(body, 3, [KILLED, 0, 0, 0], [shrunk])


def test_a_newcomer_takes_no_local_rank_that_a_survivor_has():
    shrunk, all_began = fork.Event(), fork.Barrier(2)

    def body():
        gpu = hvd.local_rank()

        @hvd.elastic.run
        def train(state):
            assert hvd.local_rank() == gpu
            if hvd.size() == 1:
                shrunk.set()
                commit_until_interrupted(state)
            elif not shrunk.is_set():
                all_began.wait(DEADLINE)
                if hvd.rank() == 0:
                    die()
                hvd.barrier()
            assert hvd.allgather_object(gpu) == [1, 0]

        train(hvd.elastic.TorchState())

    # As when the lower rank has been taken on another host.
    run_workers(body, 2, [KILLED, 0, 0], [shrunk], newcomer={"PUSHMESH_RANK": 5})


def warm_up():
    weight = torch.ones(1, requires_grad=True)
    hvd.DistributedOptimizer(torch.optim.SGD([weight], 1))
    weight.sum().backward()


@pytest.mark.parametrize(
    ("extra", "complaint"),
    [
        (hvd.barrier, None),
        (lambda: hvd.broadcast_object(1), "move the call into that function"),
        (warm_up, "move the call into that function"),
        (lambda: hvd.broadcast_parameters(torch.nn.Linear(1, 1).state_dict(), 0), "does not hold"),
    ],
)
def test_collectives_before_the_function_do_not_stall_a_job_that_grows(extra, complaint, capfd):
    running = fork.Event()

    def body():
        model = torch.nn.Linear(1, 1)
        torch.nn.init.constant_(model.weight, 7 - hvd.rank())
        plain = torch.optim.SGD(model.parameters(), 1)
        hvd.broadcast_parameters(model.named_parameters(), 0)
        hvd.broadcast_optimizer_state(plain, 0)
        extra()

        @hvd.elastic.run
        def train(state):
            if not running.is_set():
                running.set()
                commit_until_interrupted(state)

        train(hvd.elastic.TorchState(model, hvd.DistributedOptimizer(plain)))
        assert model.weight.item() == 7

    run_workers(body, 1, [0, 1 if complaint else 0], [running])
    assert (complaint or "") in capfd.readouterr().err


def test_a_newcomer_skips_no_broadcast_that_the_members_have_yet_to_make():
    began = fork.Event()

    def body():
        began.set()
        while hvd.size() == 1:
            hvd.shutdown()
            hvd.init()
        weight = torch.tensor([7 - hvd.rank()])
        hvd.broadcast_parameters([weight], 0)
        assert weight.item() == 7

    run_workers(body, 1, [0, 0], [began])


def test_a_loss_in_the_first_sync_does_not_undo_a_loaded_checkpoint():
    def body():
        state = hvd.elastic.TorchState(epoch=0)
        if hvd.rank() == 1:
            die()
        state.epoch = 7
        assert hvd.elastic.run(lambda state: state.epoch)(state) == 7

    run_workers(body, 2, [KILLED, 0])


def test_a_newcomer_keeps_the_state_that_it_got_when_the_founder_dies():
    trained = fork.Event()

    def body():
        @hvd.elastic.run
        def train(state):
            if not trained.is_set():
                state.step = 7
                trained.set()
                while True:
                    state.check_host_updates()  # It never commits.
            if hvd.size() == 2:
                hvd.barrier()
                if hvd.rank() == 0:
                    die()
                hvd.barrier()
            return state.step

        assert train(hvd.elastic.ObjectState(hvd.broadcast_object, hvd.rank, step=0)) == 7

    run_workers(body, 1, [KILLED, 0], [trained])


def test_the_sampler_gives_each_sample_once_whatever_the_size():
    def body():
        @hvd.elastic.run
        def train(state):
            for index, sample in enumerate(state.sampler):
                if hvd.size() == 3 and index == 2:
                    hvd.barrier()
                    if hvd.rank() == 1:
                        die()
                state.seen += hvd.allgather_object(sample)
                state.sampler.record_batch(index, 1)
                state.commit()

        state = hvd.elastic.TorchState(sampler=hvd.elastic.ElasticSampler(range(12)), seen=[])
        train(state)
        assert sorted(state.seen) == list(range(12)) != state.seen
        state.sampler.set_epoch(1)
        assert len(state.sampler) == 6
        assert list(state.sampler) != state.seen[hvd.rank() :: 2]
        assert list(hvd.elastic.ElasticSampler(["only"])) == [0]

    run_workers(body, 3, [KILLED, 0, 0])


def test_restore_undoes_everything_since_the_commit_however_often():
    class Counter(list):
        pass

    class Handler(states.StateHandler):
        def save(self):
            self.length = len(self.value)

        def restore(self):
            del self.value[self.length :]

    def body():
        states.set_handler_registry([(Counter, Handler), *states.get_handler_registry()])
        model, counter = torch.nn.Linear(1, 1), Counter()
        optimizer = torch.optim.Adam(model.parameters())
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        state = hvd.elastic.TorchState(model, optimizer, schedule=schedule, counter=counter, log=[])

        def step():
            optimizer.zero_grad()
            model(torch.ones(1)).square().backward()
            optimizer.step()
            schedule.step()
            counter.append(1)
            state.log.append(1)
            return model.weight.item(), schedule.get_last_lr(), len(counter), len(state.log)

        step()
        state.commit()
        expected = step()
        for _ in range(2):
            state.restore()
            assert step() == expected

    run_workers(body, 1, [0])


def test_restore_forgets_that_a_scaler_has_unscaled():
    model, scaler = torch.nn.Linear(1, 1), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), 1)
    state = hvd.elastic.TorchState(model, optimizer, scaler=scaler)
    expected = model.bias.item() - 1
    for is_cut_short in (True, False):
        optimizer.zero_grad()
        scaler.scale(model.bias).backward()
        scaler.unscale_(optimizer)
        if is_cut_short:
            state.restore()
    scaler.step(optimizer)
    assert model.bias.item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        ({"HOROVOD_ELASTIC_MIN_NP": 2}, "needs at least 2 workers"),
        ({"HOROVOD_ELASTIC_RESET_LIMIT": 0}, "exceeded its reset limit of 0"),
    ],
)
def test_a_job_that_cannot_go_on_says_why(variables, complaint):
    def body():
        @hvd.elastic.run
        def train(state):
            if hvd.rank() == 0:
                die()
            commit_until_interrupted(state)

        os.environ["HOROVOD_ELASTIC_TIMEOUT"] = "1" if "workers" in complaint else "600"
        with pytest.raises(RuntimeError, match=complaint):
            train(hvd.elastic.TorchState())

    run_workers(body, 2, [KILLED, 0], **variables)


def test_below_the_minimum_training_waits_for_a_newcomer():
    lost = fork.Event()

    class State(hvd.elastic.TorchState):
        def restore(self):
            super().restore()
            lost.set()

    def body():
        @hvd.elastic.run
        def train(_):
            if hvd.rank() == 0 and not lost.is_set():
                die()
            return hvd.allreduce(torch.ones(1), op=hvd.Sum).item()

        assert train(State()) == 2

    run_workers(body, 2, [KILLED, 0, 0], [lost], HOROVOD_ELASTIC_MIN_NP=2)


def test_a_newcomer_does_not_train_from_scratch_when_the_state_is_gone(capfd):
    running = fork.Event()

    def body():
        running.set()
        die()

    run_workers(body, 1, [KILLED, 1], [running])
    assert "no worker that has the training state is left" in capfd.readouterr().err


def test_errors_that_no_loss_has_caused_are_not_retried_for_ever():
    def body():
        calls, resets = [], []

        @hvd.elastic.run
        def train(_, errors):
            calls.append(1)
            raise errors.pop(0)

        state = hvd.elastic.TorchState()
        state.register_reset_callbacks([lambda: resets.append(1)])
        with pytest.raises(pushmesh.Mismatch):
            train(state, [HostsUpdatedInterrupt(False), pushmesh.Mismatch()])
        assert (len(calls), len(resets)) == (2, 1)
        with pytest.raises(hvd.HorovodInternalError, match="3"):
            train(state, [hvd.HorovodInternalError(number) for number in range(9)])
        with pytest.raises(TypeError, match="the first argument must be"):
            train(None, [])
        hvd.shutdown()
        assert not hvd.is_initialized()
        hvd.init()
        assert hvd.allgather_object(hvd.rank()) == [0, 1]

    run_workers(body, 2, [0, 0])


def test_run_starts_an_elastic_job():
    how = {"num_proc": 1, "min_num_proc": 1, "max_num_proc": 2, "cooldown_range": [1, 2]}
    assert horovod.run(os.getenv, ["HOROVOD_ELASTIC"], **how) == ["1"]


def test_horovodrun_fails_with_its_last_members():
    output = run("horovodrun -np 2 --min-np 1 bash -c 'printf $HOROVOD_RANK; exit 7'", status=7)
    assert "[worker 0] 0\n" in output
    assert "[worker 1] 1\n" in output


def test_horovodrun_does_not_wait_for_a_frozen_worker_that_the_others_have_given_up():
    Path("worker.py").write_text(
        "import os, signal\n"
        "from horovod.common.driver_folder import DriverFolder\n"
        "if os.environ['HOROVOD_RANK'] == '1':\n"
        "    signal.raise_signal(signal.SIGSTOP)\n"
        "DriverFolder(os.environ['HOROVOD_ELASTIC_FOLDER']).report_members(2, [0], 0)\n"
    )
    assert run("horovodrun -np 2 --min-np 1 python worker.py") == ""


def test_horovodrun_waits_for_slots_and_then_fails():
    flags = "--host-discovery-script 'echo localhost:1' --elastic-timeout 1"
    assert "needs 2 slots, but this host has 1" in run(f"horovodrun -np 2 {flags} true", status=1)


def test_a_signal_ends_the_workers_and_what_they_started():
    command = "bash -c 'sleep 300 & echo $!; wait'"
    with started(f"exec horovodrun -np 1 --min-np 1 {command}") as process:
        stat = Path(f"/proc/{process.stdout.readline().split()[-1]}/stat")
        process.terminate()
        assert process.wait(DEADLINE) == 128 + signal.SIGTERM
    # Even a process that has been killed needs a turn on a core to end.
    deadline = time.monotonic() + DEADLINE
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        while stat.read_text().split()[2] != "Z":
            assert time.monotonic() < deadline, "the worker's child lives on"
            time.sleep(0.01)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--min-np 3", "--min-np <= -np"),
        ("--min-num-proc 1 --max-num-proc 1", "-np <= --max-np"),
        ("--min-np 1 --blacklist-cooldown-range 5 2", "MIN <= MAX"),
        ("--min-np 1 --reset-limit -1", "cannot be negative"),
        ("--min-np 1 -H localhost:1,node2:1", "node2 is another host"),
        ("--host-discovery-script false", "the discovery script failed"),
        ("--host-discovery-script hostname", "give --slots-per-host"),
    ],
)
def test_horovodrun_names_what_is_wrong(flags, complaint, monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(sys, "argv", ["horovodrun", "-np", "2", *flags.split(), "true"])
    with pytest.raises(SystemExit, match="2"):
        launch.run_commandline()
    assert complaint in capsys.readouterr().err
