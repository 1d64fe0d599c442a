"""The GPU check: `python bench/gpu_check.py results.json`. It needs Linux and the libraries, but no install."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

MODELS = ("wrn-28-2", "cnn", "wrn-28-10")
COMMANDS = {
    "train-vat": "train cifar10 --ratio 0.6 --base vat",
    "train-full": "train cifar10 --ratio 0.6 --preset full",
    "sweep": "sweep mnist --jobs 8",
}
LOOPS: dict[str, dict[str, Any]] = {
    "loop-vat": {"source": "cifar10", "base": "vat", "compile": "off", "cuda_streams": 1},
    "loop-vat-streams": {"source": "cifar10", "base": "vat", "compile": "off", "cuda_streams": 16},
    "loop-cnn": {"source": "mnist", "preset": "paper", "compile": "on"},
}
# In order of priority. Each job's value is `Job.priority_seconds`.
DEFAULT_JOBS = {
    **{f"uncompiled-{model}": 120 for model in MODELS},
    **{f"compiled-{model}": 300 for model in MODELS},
    **dict.fromkeys(("train-vat", *LOOPS, "photos", "kernels", "checks", "streams", "memory", "commands"), 0),
}
LONG_JOBS = ("train-full", "sweep", "peers-resnet-18", "peers-resnet-32", "peers-vit")  # several minutes each


def run_job(name: str, device_name: str, directory: Path, data_directory: Path | None) -> None:
    from ds3l_fast.bench.gpu import checks, commands, photos, steps
    from ds3l_fast.bench.gpu.scheduler import report_result
    from ds3l_fast.core.device import resolve_device

    directory.mkdir()
    kind, _, model = name.partition("-")
    if name in COMMANDS:
        commands.time_command(f"{COMMANDS[name]} --device {device_name}", directory, data_directory)
    elif name == "commands":
        commands.run_smoke_commands(device_name, directory)
    elif name == "photos":
        photos.time_photo_training(device_name, directory)
    elif name in LOOPS:
        steps.time_training_loop(resolve_device(device_name), directory, LOOPS[name])
    elif kind == "peers":
        steps.time_reweighting_loops(resolve_device(device_name), model)
    elif name == "kernels":
        steps.time_kernels(resolve_device(device_name))
    elif name == "streams":
        checks.check_graph_parity(resolve_device(device_name), stream_count=16)
        report_result(check_graph_parity="passed")
    elif model:
        steps.time_engines(resolve_device(device_name), model, "on" if kind == "compiled" else "off")
    else:
        for check in checks.CHECKS if name == "checks" else checks.MEMORY_CHECKS:
            report_result(**{check.__name__: check(resolve_device(device_name)) or "passed"})


def parse_arguments() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, nargs="?", default=Path("gpu_check.json"))
    parser.add_argument("--jobs", nargs="+", choices=[*DEFAULT_JOBS, *LONG_JOBS], default=list(DEFAULT_JOBS))
    parser.add_argument("--data-dir", type=Path, help="holds MNIST and CIFAR-10; synthetic data by default")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--timeout", type=float, default=530, help="in seconds, for all jobs together")
    parser.add_argument("--overwrite", action="store_true", help="replace a file that this check did not write")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    return parser, parser.parse_args()


def main() -> int:
    parser, arguments = parse_arguments()
    sys.path[0] = str(Path(__file__).resolve().parent.parent)
    if arguments.worker:
        run_job(arguments.jobs[0], arguments.device, arguments.out, arguments.data_dir)
        return 0
    start_time = time.monotonic()
    from ds3l_fast.bench.gpu.scheduler import Job, run_jobs
    from ds3l_fast.core.device import describe_environment, resolve_device
    from ds3l_fast.core.outputs import OutputFile, read_file_header
    from ds3l_fast.standalone.errors import InputError

    try:
        output = OutputFile(
            arguments.out, "a GPU check", lambda path: b'"machine"' in read_file_header(path), arguments.overwrite
        )
        results: dict[str, dict[str, Any]] = {"machine": describe_environment(resolve_device(arguments.device))}
    except InputError as error:
        parser.error(str(error).replace("Use --device cpu.", "This check needs a GPU."))

    def write_result(name: str, fields: dict[str, Any]) -> None:
        elapsed_seconds = round(time.monotonic() - start_time)
        results.setdefault(name, {"first_result_seconds": elapsed_seconds}).update(fields)
        output.write_text(json.dumps(results, indent=2) + "\n")
        print(f"{elapsed_seconds:4} s  {name}: {', '.join(fields)}", flush=True)

    options = ["--worker", "--device", arguments.device]
    options += ["--data-dir", str(arguments.data_dir.absolute())] if arguments.data_dir else []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as work_directory:
        jobs = [
            Job(
                name,
                [sys.executable, __file__, f"{work_directory}/{name}", *options, "--jobs", name],
                DEFAULT_JOBS.get(name, 0),
            )
            for name in dict.fromkeys(arguments.jobs)
        ]
        run_jobs(jobs, Path(work_directory), arguments.timeout, write_result)
    failed = [name for name, result in results.items() if "failed" in result]
    print(f"Wrote {arguments.out}. Failed: {', '.join(failed) or 'nothing'}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
