"""Each part runs in a process of its own, with its share of the time, so that one that fails stops no other."""

import argparse
import importlib
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from deploy_rcnn.files import write_files
from deploy_rcnn.runtime.cuda import find_gpu
from deploy_rcnn.validate.benchmark import hardware_name

# Each part's module, and its weight in sharing out the time. What one leaves goes to the rest.
PARTS = {
    "tests": ("suite", 10),
    "ops": ("ops", 3),
    "network": ("network", 8),
    "folder": ("network", 2),
    "accuracy": ("network", 3),
    "training": ("network", 4),
    "untuned": ("network", 3),
    "tuning": ("ops", 4),
    "engines": ("engines", 8),
}


def run_here(part: str, rows: Path) -> None:
    from tools.gpu_check.setting import CannotRun, this_machine

    with rows.open("w", buffering=1) as file, this_machine() as setting:
        try:
            for row in getattr(importlib.import_module(f"tools.gpu_check.{PARTS[part][0]}"), part)(setting):
                file.write(json.dumps(row) + "\n")
        except CannotRun as cause:
            file.write(json.dumps({"cannot_run": str(cause)}) + "\n")


def run_apart(part: str, seconds: float, rehearsal: bool) -> dict[str, Any]:
    """The rows that a part has written by its end, or by the end of its time."""
    started = time.monotonic()
    with TemporaryDirectory() as folder, Path(folder, "log").open("w+", errors="replace") as log:
        (rows := Path(folder, "rows")).touch()
        process = subprocess.Popen(
            [sys.executable, "-m", "tools.gpu_check", part, "--rows", str(rows)],
            stdout=log,
            stderr=log,
            env={**os.environ, "TRITON_INTERPRET": str(int(rehearsal)), "TMPDIR": folder},
            start_new_session=True,
        )
        try:
            status = "failed" if process.wait(seconds) else "done"
        except subprocess.TimeoutExpired:
            status = "out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with any compiler that it started
            process.wait()
        found = [json.loads(line) for line in rows.read_text().splitlines()]
        log.seek(0)
        output = {} if status == "done" else {"output": log.read()[-6000:]}
    status = "skipped" if any("cannot_run" in row for row in found) else status
    return {"status": status, "seconds": round(time.monotonic() - started), "rows": found, **output}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all: {', '.join(PARTS)}")
    parser.add_argument("--minutes", type=float, default=7.8, help="for all the parts together")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--rows", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    parts = options.parts or list(PARTS)
    deadline = time.monotonic() + 60 * options.minutes
    if unknown := set(parts) - set(PARTS):
        parser.error(f"there is no part '{min(unknown)}'")
    if options.rows:
        run_here(parts[0], options.rows)
        return 0

    gpu = find_gpu()
    report: dict[str, Any] = {
        "hardware": hardware_name(str(gpu) if gpu else None),
        "rehearsal": gpu is None,
        "parts": {},
    }
    print(report["hardware"], "" if gpu else "\nThere is no GPU: this is a rehearsal, and its times mean nothing.")
    for index, part in enumerate(parts):
        share = PARTS[part][1] / sum(PARTS[later][1] for later in parts[index:])
        result = report["parts"][part] = run_apart(part, share * (deadline - time.monotonic()), gpu is None)
        write_files({options.output: json.dumps(report, indent=1).encode()})
        lines = [
            f"{part}: {result['status']} in {result['seconds']} s",
            *(f"  {json.dumps(x)}" for x in result["rows"]),
        ]
        print(*lines, result.get("output", "")[-1500:], sep="\n", flush=True)
    print(f"Wrote {options.output}.")
    return int(any(result["status"] not in ("done", "skipped") for result in report["parts"].values()))


if __name__ == "__main__":
    sys.exit(main())
