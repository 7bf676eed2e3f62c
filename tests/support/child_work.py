"""Work for a child process, which has to import it by name."""

import logging
import os
import time


def chatty(progress):
    os.write(1, b"a library's own output")
    progress("Working", 0.5)
    logging.getLogger("deploy_rcnn.somewhere").warning("100%s", "%")
    return os.getpid()


def raising(error, progress):
    raise error


def waiting(progress):
    progress(str(os.getpid()), 0)
    time.sleep(120)
