"""How the tests share the cores under pytest-xdist: a worker a core, a thread a worker, and none left idle."""

import os

import pytest

from deploy_rcnn.threads import CORES

MOST_WORKERS = 8  # each holds PyTorch, and with more the longest tests decide the time
THREAD_LIMITS = ("OMP_NUM_THREADS", "ORT_INTRA_OP_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")
COSTLY_MARKS = ("installs", "frameworks", "slow")  # from the longest tests down


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    return min(CORES, MOST_WORKERS)


def pytest_configure(config):
    """The workers inherit these, and so do their children. Threads that outnumber the cores spin while they wait."""
    if getattr(config.option, "numprocesses", None):
        os.environ.update(dict.fromkeys(THREAD_LIMITS, "1"))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """One worker makes the shared models while the others start on long tests that need none. Short tests go last."""
    if not hasattr(config, "workerinput"):
        return

    def place(item):
        ranks = [rank for rank, mark in enumerate(COSTLY_MARKS) if item.get_closest_marker(mark)]
        return not ranks, "demo" in item.fixturenames, ranks

    items.sort(key=place)
    for fixture in ("reduced", "demo"):  # the first includes the second
        if maker := next((item for item in items if fixture in item.fixturenames), None):
            items.remove(maker)
            items.insert(0, maker)
            return
