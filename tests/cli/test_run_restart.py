"""`pushmesh run --restart`."""

import re
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/python/elastic.py"


@pytest.mark.parametrize("death", ["os.kill(os.getpid(), signal.SIGKILL)", "raise RuntimeError"])
def test_training_ends_as_if_nothing_had_happened(cli, script, tmp_path, death):
    mortal = script(f"""
        sys.path.insert(0, {str(EXAMPLE.parent)!r})
        sys.dont_write_bytecode = True
        import elastic
        real = elastic.gradient
        def gradient(weights, rank, step):
            # Workers can be a step apart at a loss, and the job goes on from the senior's.
            if (rank, step) == (1, 50):
                open("{tmp_path}/senior", "w").close()
            while (rank, step) == (2, 50) and not os.path.exists("{tmp_path}/senior"):
                time.sleep(0.001)
            mark = f"{tmp_path}/died{{rank}}"
            if (rank, step) in [(0, 20), (2, 50)] and not os.path.exists(mark):
                open(mark, "x").close()
                {death}
            return real(weights, rank, step)
        elastic.STEPS, elastic.gradient = 60, gradient
        elastic.main()
    """)
    troubled = cli("run", "-w", 3, "-s", 1, "--restart", 2, "--", mortal)
    calm = cli("run", "-w", 3, "--", mortal)
    assert (troubled.status, calm.status) == (0, 0), troubled.err + calm.err
    assert "starting it again (2 of 2)" in troubled.err
    assert "starts at step 50" in troubled.out
    results = re.findall("weights .*", troubled.out + calm.out)
    assert len(results) == 6
    assert len(set(results)) == 1


def test_a_server_is_restarted_and_outlasts_the_only_worker(cli, script, tmp_path):
    server = script("""
        import pushmesh
        with pushmesh.Server() as server:
            for request in server:
                if request.meta == b"die":
                    os._exit(3)
                request.respond([])
    """)
    worker = script(f"""
        import pushmesh
        with pushmesh.Worker() as worker:
            if not os.path.exists("{tmp_path}/died"):
                open("{tmp_path}/died", "x").close()
                raise RuntimeError
            for meta in [b"", b"die"]:
                try:
                    worker.push_pull([], [], server=0, meta=meta)
                except pushmesh.PeerLost:
                    print("lost after", meta)
            while True:
                try:
                    worker.push_pull([], [], server=0)
                    break
                except pushmesh.PeerLost:
                    time.sleep(0.02)
    """)
    arguments = [
        "--restart",
        2,
        "--rejoin-timeout=inf",
        "--grace=0.5",
        "--serve",
        server,
        "--",
        worker,
    ]
    job = cli("run", "-w", 1, "-s", 1, *arguments)
    assert (job.status, job.out) == (0, "[worker 0] lost after b'die'\n"), job.err


def test_the_job_fails_when_the_restarts_are_used_up(cli):
    job = cli("run", "-w", 1, "--restart", 2, "--", sys.executable, "-c", "print('up'); exit(7)")
    assert (job.status, job.out) == (7, "[worker 0] up\n" * 3)


def test_a_negative_count_is_refused(cli):
    job = cli("run", "-w", 1, "--restart=-1", "--", "true")
    assert job.status != 0
    assert "--restart" in job.err
