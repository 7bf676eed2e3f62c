"""A detector that was open when the process forked."""

import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import threading
from contextlib import suppress

import psutil
import pytest

from deploy_rcnn import Detector, UserError
from deploy_rcnn.runtime import onnx_runtime

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]

# A program of its own, since a hang at exit needs an exit. Two threads, or there would be none to lose.
PROGRAM = """
import multiprocessing, os, sys
from deploy_rcnn import Detector

image, *models = sys.argv[1:]
detectors = [Detector(model, "cpu", threads=2) for model in models]

def scores(_=None):
    return [found.scores.round(4).tolist() for each in detectors for found in each([image, image])]

def scores_of_new_detectors():
    detectors[:] = [Detector(model, "cpu", threads=2) for model in models]
    return scores()

expected = scores()
assert all(expected)
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map(scores, range(2)) == [expected] * 2
    assert pool.apply(scores_of_new_detectors) == expected
if not (child := os.fork()):
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
assert scores() == expected
"""


@pytest.mark.slow
def test_forked_workers_find_what_their_parent_does_and_exit(trained):
    words = [sys.executable, "-c", PROGRAM, trained.images[0], trained.onnx, trained.checkpoint]
    with psutil.Popen(words, stderr=subprocess.PIPE, text=True, env=os.environ | {"OMP_NUM_THREADS": "2"}) as program:
        try:
            errors = program.communicate(timeout=180)[1]
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in (*program.children(recursive=True), program):
                    process.kill()
    assert program.returncode == 0, errors


def in_a_child(work):
    """What `work` returns or raises."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def run():
        try:
            sender.send(work())
        except Exception as error:
            sender.send(error)

    child = context.Process(target=run)
    child.start()
    try:
        assert receiver.poll(60), "the child hangs"
        return receiver.recv()
    finally:
        child.kill()
        child.join()


def test_a_fork_during_another_threads_call_leaves_no_lock_held(trained):
    detector = Detector(trained.checkpoint, "cpu")
    inside, forked = threading.Event(), threading.Event()

    def wait_for_the_fork(*_):
        if not inside.is_set():
            inside.set()
            forked.wait()

    detector._backend.model.register_forward_pre_hook(wait_for_the_fork)
    caller = threading.Thread(target=detector, args=(trained.images[0],))
    caller.start()
    inside.wait()
    try:
        count = in_a_child(lambda: len(detector(trained.images[0])))
    finally:
        forked.set()
        caller.join()
    assert count == len(detector(trained.images[0])) > 0


def test_a_child_reads_a_large_model_again_unless_it_was_replaced(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_runtime, "SMALL_BYTES", 0)
    detector = Detector(path := shutil.copy(trained.onnx, tmp_path), "cpu")
    assert in_a_child(lambda: len(detector(trained.images[0]))) == len(detector(trained.images[0])) > 0
    with open(path, "ab") as file:  # noqa: PTH123
        file.write(b"other weights")
    assert "has changed since" in str(in_a_child(lambda: detector(trained.images[0])))


def test_a_model_on_a_gpu_refuses_in_the_child_and_is_not_freed_there(trained, monkeypatch):
    detector = Detector(trained.onnx, "cpu")
    backend = detector._backend
    backend.gpu = "a GPU"  # all that is looked at, for an engine too

    def use_and_close():
        with pytest.raises(UserError, match=r'before the process forked.*get_context\("spawn"\)'):
            detector(trained.images[0])
        detector.close()
        return backend._sessions is not None

    assert in_a_child(use_and_close) is True
    assert len(detector(trained.images[0]))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["checkpoint", "onnx"])
def test_a_real_gpu_goes_on_working_in_the_parent(trained, kind):
    with Detector(getattr(trained, kind), "cuda") as detector:
        count = len(detector(trained.images[0]))
        assert "spawn" in str(in_a_child(lambda: detector(trained.images[0])))
        assert len(detector(trained.images[0])) == count > 0


def test_a_stream_that_began_in_the_parent_refuses_in_the_child(trained):
    stream = Detector(trained.onnx, "cpu").stream(trained.images)
    next(stream)
    assert "before the process forked" in str(in_a_child(lambda: list(stream)))
    assert len(list(stream)) == len(trained.images) - 1


def test_sending_a_detector_to_a_worker_says_what_to_do(trained):
    with pytest.raises(UserError, match="Send its path"):
        pickle.dumps(Detector(trained.onnx, "cpu"))
