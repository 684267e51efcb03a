"""Jobs that need more descriptors than the soft limit allows."""

import resource
from functools import partial

SOFT = 48
HARD = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
SUMS = ("bench", "allreduce", "--size=1M", "--iterations=1", "--json", "--transport=tcp")


def limit(hard=HARD):
    return partial(resource.setrlimit, resource.RLIMIT_NOFILE, (SOFT, hard))


def test_run_outgrows_the_limit_and_hands_it_on(cli):
    result = cli("run", "-w", SOFT, "--", "sh", "-c", "ulimit -Sn", preexec_fn=limit())
    assert result.status == 0, result.err
    assert [line.split()[-1] for line in result.out.splitlines()] == [str(SOFT)] * SOFT


def test_a_scheduler_and_a_server_outgrow_the_limit(start):
    coordinator = start("scheduler", "--scheduler=127.0.0.1:0", preexec_fn=limit())
    env = {"PUSHMESH_SCHEDULER": coordinator.line().removeprefix("listening at ")}
    server = start("server", "--transport=tcp", env=env, preexec_fn=limit())
    job = (f"-w{SOFT}", "-s1")
    workers = [start(*SUMS, *job, env=env, preexec_fn=limit()) for _ in range(SOFT)]
    (report,) = [report for worker in workers for report in worker.finish().reports()]
    assert report["workers"] == SOFT
    assert (server.finish().status, coordinator.finish().status) == (0, 0)


def test_a_small_job_leaves_the_limit_alone(cli, script):
    program = script("""
        import pushmesh, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 512))
        with pushmesh.Worker():
            print(*resource.getrlimit(resource.RLIMIT_NOFILE))
    """)
    assert cli("run", "-w2", "--", program).out.count("256 512") == 2


def test_a_hard_limit_that_is_too_low_is_named(cli):
    for workers in (SOFT // 2, SOFT):
        result = cli("run", "-w", workers, "--", "sleep", "1000", preexec_fn=limit(SOFT))
        assert result.status == 1
        assert "`ulimit -n`" in result.err
