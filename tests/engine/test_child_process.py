import errno
import os
import subprocess
import sys
from functools import partial

import psutil
import pytest

from deploy_rcnn import CheckFailed
from deploy_rcnn.engine.child_process import Crashed, run_in_child
from deploy_rcnn.progress import silent
from tests.support import child_work
from tests.support.manual import ROOT


def test_progress_and_remarks_come_back_and_an_unfinished_task_is_ended(caplog, capfd):
    seen = []
    assert run_in_child(child_work.chatty, lambda *report: seen.append(report)) not in (None, os.getpid())
    assert (seen, caplog.messages, capfd.readouterr().out) == ([("Working", 0.5), ("Working", 1)], ["100%"], "")


@pytest.mark.parametrize(
    ("raised", "kind", "said"),
    [
        (CheckFailed("it differs"), CheckFailed, "it differs"),
        (OSError(errno.ENOSPC, "No space left"), OSError, "No space left"),
        (KeyError("x"), Crashed, "KeyError: 'x'"),
        (SystemExit(5), Crashed, "exit status 5"),
    ],
)
def test_an_error_keeps_its_kind_unless_nobody_expected_it(raised, kind, said):
    with pytest.raises(kind, match=said):
        run_in_child(partial(child_work.raising, raised), silent)


def test_a_script_with_no_main_guard_runs_once_and_its_child_dies_with_it(tmp_path):
    (tmp_path / "script.py").write_text(
        f"import sys; sys.path.append({str(ROOT)!r}); print('started')\n"
        "from deploy_rcnn.engine.child_process import run_in_child\n"
        "from tests.support.child_work import waiting\n"
        "run_in_child(waiting, lambda task, done: print(task, flush=True))\n"
    )
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE, text=True) as parent:
        assert parent.stdout.readline() == "started\n"
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    psutil.wait_procs([child], timeout=10)
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE
