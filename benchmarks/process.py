"""Run one side of a job in a process of its own, and measure that process."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from multiprocessing import get_context
from pathlib import Path

from job import Job
from tuning import Tuning

HERE = Path(__file__).resolve().parent
RSS_UNIT = 1 if sys.platform == "darwin" else 1024


@dataclass(frozen=True)
class Run:
    steps: list[dict]
    start_seconds: float
    """Until the first step was logged."""
    wall_seconds: float
    peak_gb: float
    gpu_peak_gb: float


def run_ours(job: Job, until: Callable[[Job], bool] | None = None) -> Run:
    if job.command == "sample":
        return run(job, [sys.executable, HERE / "sampling.py", json.dumps(asdict(job))])
    return run(job, [sys.executable, "-m", "rlhf", *job.arguments()], until=until)


def run_trl(job: Job, tuning: Tuning, python: str = sys.executable, until: Callable[[Job], bool] | None = None) -> Run:
    script = HERE / ("sampling.py" if job.command == "sample" else "peer.py")
    command = [python, script, json.dumps(asdict(job)), json.dumps(asdict(tuning))]
    return run(job, command, tuning.environment(), until)


def trl_version(python: str) -> str:
    code = "from importlib.metadata import version; print(version('trl'))"
    return subprocess.check_output([python, "-c", code], text=True).strip()


def run(
    job: Job,
    command: list[str | Path],
    environment: Mapping[str, str] | None = None,
    until: Callable[[Job], bool] | None = None,
) -> Run:
    """Run `command` to its end, or stop it once `until(job)` holds."""
    out = Path(job.out)
    out.mkdir(parents=True)  # a used folder would be resumed, not rerun
    log = out.with_name(f"{out.name}.log")
    gpu_idle = gpu_peak = gpu_gb()
    start, stopped, first_step = time.perf_counter(), False, 0.0
    with log.open("wb") as file:
        child = subprocess.Popen(command, stdout=file, stderr=file, env={**os.environ, **(environment or {})})
    try:
        # Popen.wait would discard the child's resource usage.
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            time.sleep(0.25)
            if not first_step and job.logged():
                first_step = time.perf_counter() - start
            gpu_peak = max(gpu_peak, gpu_gb())
            if until and not stopped and (stopped := until(job)):
                os.kill(child.pid, signal.SIGKILL)
    except BaseException:
        child.kill()
        raise
    _, status, usage = ended
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode and not stopped:
        tail = log.read_text(encoding="utf-8", errors="replace")[-4000:]
        raise SystemExit(f"{tail}\n{out.name} ended with status {child.returncode}")
    seconds = time.perf_counter() - start
    return Run(job.logged(), first_step or seconds, seconds, usage.ru_maxrss * RSS_UNIT / 1e9, gpu_peak - gpu_idle)


def gpu_gb() -> float:
    """Memory in use on all NVIDIA cards, read from outside so that neither side has to report it."""
    if not shutil.which("nvidia-smi"):
        return 0.0
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    mebibytes = subprocess.run(query, capture_output=True, text=True).stdout.split()
    return sum(int(used) for used in mebibytes if used.isdigit()) * 2**20 / 1e9


def isolated(function: Callable, *arguments: object):
    """Call `function` in a fresh process.

    A child's peak memory starts from its parent's, so the harness must never hold a model itself.
    """
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
