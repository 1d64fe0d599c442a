"""The GPU check's scheduler, and its script on a CPU."""

import json
import sys

import pytest

from ds3l_fast.bench.gpu.scheduler import Job, run_jobs
from tests.support.paths import REPOSITORY_ROOT
from tests.support.processes import run_python

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the scheduler uses POSIX signals")
PREAMBLE = "import os, time\nfrom ds3l_fast.bench.gpu.scheduler import report_result, request_exclusive_use\n"
TIMED_JOB = "with request_exclusive_use():\n    report_result(is_timed=True)"


def run_scripts(tmp_path, scripts, timeout=60, priority_seconds=60):
    jobs = [Job(name, [sys.executable, "-c", PREAMBLE + code], priority_seconds) for name, code in scripts.items()]
    results = []
    run_jobs(jobs, tmp_path, timeout, lambda name, fields: results.append((name, fields)))
    return results


def test_jobs_are_timed_in_priority_order(tmp_path):
    results = run_scripts(tmp_path, {"first": f"time.sleep(1)\n{TIMED_JOB}", "second": TIMED_JOB})
    assert [name for name, _ in results] == ["first", "second"]


def test_hung_job_keeps_its_partial_result_and_blocks_no_other(tmp_path):
    scripts = {"hung": "report_result(rows=1)\ntime.sleep(60)", "fast": TIMED_JOB}
    results = run_scripts(tmp_path, scripts, timeout=4, priority_seconds=1)
    assert ("hung", {"rows": 1}) in results and ("fast", {"is_timed": True}) in results
    assert results[-1][0] == "hung" and "Timed out" in results[-1][1]["failed"]


def test_other_jobs_are_suspended_during_timing_and_resumed_after_crash(tmp_path):
    tick_path = str(tmp_path / "ticks")
    ticker = (
        f"for _ in range(100):\n    print(file=open({tick_path!r}, 'a'))\n    time.sleep(0.02)\nreport_result(done=1)"
    )
    timed = f"""
while not os.path.exists({tick_path!r}):
    time.sleep(0.01)
with request_exclusive_use():
    time.sleep(0.1)
    before = os.path.getsize({tick_path!r})
    time.sleep(0.4)
    report_result(tick_count=os.path.getsize({tick_path!r}) - before)
    os._exit(3)
"""
    results = run_scripts(tmp_path, {"timed": timed, "ticker": ticker})
    assert results[0] == ("timed", {"tick_count": 0}) and results[2] == ("ticker", {"done": 1})
    assert "Exit status 3" in results[1][1]["failed"]


def test_script_writes_json(tmp_path):
    script = REPOSITORY_ROOT / "bench/gpu_check.py"
    process = run_python(script, tmp_path / "out.json", "--device", "cpu", "--jobs", "kernels")
    assert process.returncode == 0, process.stdout
    assert json.loads((tmp_path / "out.json").read_text())["kernels"]["ms, 50 images, 6 classes"]["kl/torch"] > 0
