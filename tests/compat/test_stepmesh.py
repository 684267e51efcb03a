import os

import pytest
import torch

from compat_jobs import run

# Hosts 0 and 1 serve, and host 0 also schedules. Each has a process for both groups.
JOB = """
export DMLC_NUM_WORKER=2 DMLC_NUM_SERVER=2 DMLC_GROUP_SIZE=2 DMLC_NODE_RANK=$((NETLAB_HOST % 2))
export DMLC_PS_ROOT_URI=198.18.0.1 DMLC_PS_ROOT_PORT=8123 DMLC_ENABLE_RDMA=ibverbs
export DMLC_INTERFACE=auto DMLC_NODE_HOST=198.18.0.1 STEPMESH_SPLIT_QP_LAG=0
export STEPMESH_BIND_CPU_CORE=1 STEPMESH_CPU_CORES_PER_GPU=1
start() { env "$@" python "$PROGRAMS/stepmesh_checks.py" & pids+=($!); }
role=worker
case $NETLAB_HOST in
  0) role=server; start DMLC_ROLE=scheduler DMLC_INTERFACE=bond0 ;;
  1) role=server; export DMLC_INTERFACE=eth0 DMLC_NODE_HOST=$NETLAB_ADDRESS ;;
  2) export STEPMESH_MEM_SYNC=1 DMLC_ENABLE_RDMA=zmq ;;
esac
start DMLC_ROLE=$role STEPMESH_GPU=0
start DMLC_ROLE=$role STEPMESH_GPU=1
for pid in "${pids[@]}"; do wait "$pid"; done
"""


def test_two_hosts_of_each_role_in_two_groups():
    output = run(JOB, hosts=4, STEPMESH_CPU_START_OFFSET=min(os.sched_getaffinity(0)))
    assert output.count(" passed") == 9, output
    assert output.count("STEPMESH_MEM_SYNC has no counterpart") == 1
    if not os.path.isdir("/sys/class/infiniband"):
        assert output.count("DMLC_ENABLE_RDMA=ibverbs, but this host has no RDMA") == 3


def test_repeated_calls_follow_their_tensors_and_keep_none_alive():
    program = 'python "$PROGRAMS/stepmesh_repeats.py"'
    assert run(f"pushmesh run -w 1 --serve '{program}' -- {program}").count("passed") == 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_held_streams_and_a_graph_that_signals_a_thread():
    program = 'python "$PROGRAMS/stepmesh_gpu.py"'
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    run(f"pushmesh run -w 1 --serve '{program}' -- {program}", CUDA_VISIBLE_DEVICES=visible)
