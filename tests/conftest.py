import os

import covering
import pytest
import ranks
from forks import Forks

ON_GPU = ranks.TARGET != "cpu"
if ranks.TARGET != "cuda":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ |= {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}


def pytest_addoption(parser):
    parser.addoption("--covering", action="store_true", help=covering.__doc__)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--covering"):
        items[:], rest = covering.split(items)
        config.hook.pytest_deselected(items=rest)


def pytest_sessionstart():
    if ranks.TARGET == "simulated":
        import simulated_gpu

        if reason := simulated_gpu.obstacle():
            pytest.exit(f"Skipping these tests: {reason}.", returncode=0)
        simulated_gpu.install()  # for the tests that need no ranks


@pytest.fixture(params=["torch"] if ON_GPU else ["shm", "torch"])
def transport(request):
    """Runs a test on each executor."""
    return request.param


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder with the pretrained models of ``library_jobs``."""
    from library_jobs.common import write_models

    write_models(folder := tmp_path_factory.mktemp("models"))
    return folder


@pytest.fixture(scope="session")
def forks():
    if ranks.TARGET == "cuda":
        pytest.skip("these jobs use more ranks than there may be GPUs")
    yield (server := Forks())
    server.close()


def pytest_sessionfinish():
    ranks.close_pools()
