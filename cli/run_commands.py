"""The commands that use a finished run. Each imports its implementation when it runs, so `--help` is fast."""

import signal
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import ds3l_fast
from ds3l_fast.cli.options import Device, Overwrite, RunDirectory, TaskFormat, make_output_option, print_status
from ds3l_fast.core.formatting import format_count

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


def review(
    run: Annotated[
        Path,
        Argument(help="The directory of a finished run, or of images with or without labels.", metavar="RUN|SOURCE"),
    ],
    labels: Annotated[
        Path | None,
        Option(help="The CSV to save labels to; by default the run's, or labeled.csv in its source.", metavar="FILE"),
    ] = None,
    port: Annotated[int, Option(help="The port on 127.0.0.1; 0 selects a free one.")] = 0,
    browser: Annotated[bool, Option(help="Open the page in the default browser.")] = True,
    device: Device = None,
) -> None:
    """Label images and correct predictions in a browser, starting from a run or from a directory of images."""
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, _raise_interrupt)
    ds3l_fast.review(run, labels=labels, port=port, browser=browser, device=device)


def _raise_interrupt(*_: object) -> None:
    """A second signal kills the process, because interpreter shutdown can crash while a thread is still fitting."""
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_DFL)
    raise KeyboardInterrupt


def suggest(
    run: RunDirectory,
    count: Annotated[int | None, Option(help="The number of images; 25 by default, or 100 with --random.")] = None,
    out: Annotated[str | None, make_output_option("The CSV to write; standard output by default.")] = None,
    random: Annotated[bool, Option("--random", help="Draw a uniform random sample, for the audit command.")] = False,
    seed: Annotated[int | None, Option(help="The seed of the random sample; derived from the run by default.")] = None,
    format: TaskFormat = None,
    overwrite: Overwrite = False,
) -> None:
    """List the most informative images to label next."""
    from ds3l_fast.api.suggest import format_instructions
    from ds3l_fast.labels.suggestion_sheet import Suggestion
    from ds3l_fast.standalone.files import write_rows

    rows = ds3l_fast.suggest(run, count, out, random=random, seed=seed, format=format, overwrite=overwrite)
    if out is None:
        write_rows(sys.stdout, Suggestion._fields, rows, line_end="\n")
    else:
        instructions = format_instructions(ds3l_fast.Run(run), Path(out), random)
        print_status(out, f"Wrote {out}: {format_count(len(rows), 'image')}\n{instructions}")


def audit(
    run: RunDirectory,
    sheet: Annotated[
        Path, Argument(help="A CSV from suggest --random, with its labels filled in.", metavar="FILE.csv")
    ],
    json: Annotated[bool, Option("--json", help="Print the results as JSON, with fractions in [0, 1].")] = False,
) -> None:
    """Estimate open-set accuracy, and per-class precision and recall, from a labeled random sample."""
    from json import dumps

    result = ds3l_fast.audit(run, sheet)
    print(dumps(result._asdict()) if json else result)


def sort(
    run: RunDirectory,
    out: Annotated[Path, Option(help="The output directory: one subdirectory per class, and _unseen/.", metavar="DIR")],
    paths: Annotated[
        list[str] | None,
        Argument(help="Image files and directories; the run's unlabeled images by default.", metavar="[PATH]..."),
    ] = None,
    link: Annotated[bool, Option("--link", help="Create links instead of copies.")] = False,
    min_precision: Annotated[
        float | None,
        Option(help="Sort only predictions confident enough for precision P; the rest go to _review/.", metavar="P"),
    ] = None,
    audit: Annotated[
        Path | None, Option(help="A labeled random sample that certifies P with 95% confidence.", metavar="FILE.csv")
    ] = None,
    source: Annotated[
        Path | None, Option(help="The current location of the run's SOURCE, if it has moved.", metavar="DIR")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a manifest.csv that was edited.")] = False,
    device: Device = None,
) -> None:
    """Copy images into one directory per class, and images of unseen classes into clusters."""
    print(
        ds3l_fast.sort(
            run,
            paths or (),
            out=out,
            link=link,
            min_precision=min_precision,
            audit=audit,
            source=source,
            overwrite=overwrite,
            device=device or "auto",
        )
    )


def predict(
    run: RunDirectory,
    paths: Annotated[list[str], Argument(help="Image files and directories.", metavar="PATH...")],
    out: Annotated[
        str | None, make_output_option("The .csv, .json or .jsonl file to write; standard output by default.")
    ] = None,
    format: TaskFormat = None,
    overwrite: Overwrite = False,
    device: Device = None,
) -> None:
    """Classify new images, and flag those of unseen classes."""
    from ds3l_fast.api.predict import stream_predictions
    from ds3l_fast.standalone.predictions import print_predictions

    if out is None and format is None:
        print_predictions(stream_predictions(run, paths, device=device or "auto"), sys.stdout)
    else:
        count = ds3l_fast.predict(run, paths, out, device=device or "auto", format=format, overwrite=overwrite)
        assert isinstance(count, int) and out is not None
        print_status(out, f"Wrote {out}: {format_count(count, 'image')}")


def export(
    run: RunDirectory,
    out: Annotated[str, make_output_option("A .pt2 or .onnx file, or DIR/ for the ONNX file with a sorting script.")],
    overwrite: Overwrite = False,
    confidence: Annotated[bool, Option("--confidence", help="Add confidence as the model's fourth output.")] = False,
) -> None:
    """Export the model so that it runs without this package."""
    path = ds3l_fast.export(run, out, overwrite=overwrite, confidence=confidence)
    print_status(
        out, f"Wrote {path}" + (". Its README.txt explains how to sort images with it." if path.is_dir() else "")
    )
