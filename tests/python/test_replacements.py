"""A job that runs for months replaces its workers many times, and keeps nothing of the old ones."""

import numpy as np

from pushmesh import Mismatch, Worker
from python_jobs import DEADLINE, wait_until

#: Each line of input makes the program print the bytes that it has from malloc.
REPORTER = """
class Usage(ctypes.Structure):
    _fields_ = [("before", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t),
                ("between", ctypes.c_size_t * 2), ("used", ctypes.c_size_t),
                ("after", ctypes.c_size_t * 2)]
mallinfo = ctypes.CDLL(None).mallinfo2
mallinfo.restype = Usage
def report():
    for _ in sys.stdin:
        usage = mallinfo()
        print("bytes", usage.used + usage.mapped)
threading.Thread(target=report, daemon=True).start()
"""

SCHEDULER = """
with pushmesh.Scheduler(scheduler="127.0.0.1:0") as scheduler:
    print("at", scheduler.address)
    scheduler.wait()
"""

SERVER = """
for request in pushmesh.Server():
    request.respond(request.tensors)
"""

PARTNER = """
import numpy as np
worker = pushmesh.Worker()
while True:
    try:
        worker.regroup(min_workers=2)
        worker.allreduce(np.ones(4096, np.float32), name="sum")
        worker.barrier()
        worker.barrier()
    except pushmesh.PeerLost:
        pass
"""


def allocated(program):
    program.proceed()
    return int(program.expect("bytes").split()[1])


def test_replaced_workers_leave_nothing_behind(plain_job):
    options = {"elastic": True, "log_level": "off"}
    scheduler = plain_job(2, 1, scheduler="", **options).run(REPORTER + SCHEDULER)
    job = plain_job(2, 1, scheduler=scheduler.expect("at").split()[1], **options)
    programs = [scheduler, job.run(REPORTER + SERVER), job.run(REPORTER + PARTNER, rank=0)]
    ones = np.ones(4096, np.float32)

    def took_a_turn():
        try:
            worker = job.start(Worker, rank=1).result(DEADLINE)
        except Mismatch:  # The scheduler has yet to see the rank go vacant.
            return False
        with worker:
            worker.regroup(min_workers=2)
            worker.push_pull([ones], [np.empty_like(ones)])
            worker.table("t", len(ones), update="add").push([1], ones[None])
            worker.send_async(ones[:8], 0, timeout=0.01)  # Nobody receives it.
            worker.allreduce(ones.copy(), name="sum")
            worker.barrier()
        return True

    def replace(times):
        for _ in range(times):
            wait_until(took_a_turn)
        return np.array([allocated(program) for program in programs])

    before = replace(50)
    # A channel alone takes more than this. ZeroMQ's buffers come and go by 100 KB.
    assert max((replace(300) - before) / 300) < 1000
