"""The real Triton Inference Server, as environments.mk installs it. It has the Python backend and no other."""

import os
import re
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import tritonclient.grpc as triton

ENVIRONMENT = Path(__file__).parents[2] / ".frameworks/server"
SERVER = ENVIRONMENT / "lib/python3.10/site-packages/pytriton/tritonserver"
START_SECONDS = 180


def move_to_python_backend(model):
    """Change the one line of the config that names the backend. `model` is a folder with 1/model.onnx in it."""
    config = model / "config.pbtxt"
    text, changes = re.subn(r"^platform: .*", 'backend: "python"', config.read_text(), flags=re.MULTILINE)
    assert changes == 1
    config.write_text(text)
    (model / "1/model.py").write_bytes(Path(__file__).with_name("onnx_model.py").read_bytes())


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_ready(url):
    # A new client each time, since gRPC waits ever longer before it tries a refused connection again.
    with suppress(triton.InferenceServerException), triton.InferenceServerClient(url) as client:
        return client.is_server_ready(client_timeout=5)
    return False


@contextmanager
def serving(repositories, log):
    """Gives the gRPC address, once every model has loaded."""
    port = free_port()
    command = [
        SERVER / "bin/tritonserver",
        *(f"--model-repository={repository}" for repository in repositories),
        f"--backend-directory={SERVER / 'backends'}",
        "--grpc-address=127.0.0.1",
        f"--grpc-port={port}",
        "--allow-http=false",
        "--allow-metrics=false",
    ]
    environment = {
        "PATH": os.defpath,
        "PYTHONHOME": ENVIRONMENT,
        "PYTHONNOUSERSITE": "1",
        "LD_LIBRARY_PATH": ENVIRONMENT / "lib",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "ORT_DISABLE_TELEMETRY": "1",
    }
    with log.open("w") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT)
    try:
        url, deadline = f"127.0.0.1:{port}", time.monotonic() + START_SECONDS
        # Until its own log says so, whatever answers on that port is not this server.
        while f"Started GRPCInferenceService at {url}" not in log.read_text() or not is_ready(url):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield url
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()
