"""A pytest plugin, which pyproject.toml loads for every folder of tests."""

import os

import pytest

_OF_A_JOB = (
    "BYTEPS_", "DMLC_", "HOROVOD_", "MASTER_", "NCCL_", "NVIDIA_", "OMPI_", "PMI", "PUSHMESH_",
    "RANK", "SLURM_", "STEPMESH_", "TORCHELASTIC_", "WORLD_SIZE",
)  # fmt: skip


@pytest.fixture(scope="session", autouse=True)
def _no_inherited_job(tmp_path_factory):
    """Keeps the variables of whatever launched the tests from configuring their nodes, and the
    token that those make out of the home folder.

    A module that has a setting of its own, such as PUSHMESH_SEEDS, reads it as it is imported.
    """
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(_OF_A_JOB):
                patch.delenv(name)
        patch.setenv("PUSHMESH_TOKEN_FILE", str(tmp_path_factory.mktemp("user") / "token"))
        # Idle threads of OpenMP would spin, on cores that other tests need.
        patch.setenv("OMP_WAIT_POLICY", "passive")
        yield
