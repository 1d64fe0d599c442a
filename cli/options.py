"""The options that several commands share."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ds3l_fast.core.settings import SETTING_CHOICES


def make_choice_option(setting_name: str, description: str) -> Any:
    return Option(help=f"{description} One of: {', '.join(SETTING_CHOICES[setting_name])}.", metavar="NAME")


def make_output_option(description: str) -> Any:
    """Annotate this option as `str`, because a `Path` would drop the trailing slash that marks a directory."""
    return Option(help=description, metavar="FILE")


Preset = Annotated[str | None, make_choice_option("preset", "The set of default settings; quick by default.")]
ModelName = Annotated[
    str | None,
    Option(help="The architecture: cnn, small, deep, strided, wrn-D-W or a timm model name.", metavar="NAME"),
]
Steps = Annotated[int | None, Option(help="The number of optimizer steps; the preset's by default.")]
Device = Annotated[str | None, Option(help="auto (the default), cpu, cuda, cuda:N or mps.", metavar="NAME")]
DataDirectory = Annotated[Path | None, Option(help="The directory of built-in datasets; DS3L_DATA by default.")]
SeenClasses = Annotated[
    str | None,
    Option(help="The classes that get labels. SOURCE may then be a directory of class directories.", metavar="A,B,C"),
]
LabelsPerClass = Annotated[int | None, Option(help="Labeled images of each seen class.", metavar="N")]
PoolSize = Annotated[int | None, Option(help="The number of unlabeled images at ratio 0.", metavar="M")]
PoolProtocol = Annotated[
    str | None, make_choice_option("protocol", "Whether unseen images replace seen ones (the default), or are added.")
]
MetaEvery = Annotated[
    int | None, Option(help="Update the weighting network every K steps; 0 never updates it.", metavar="K")
]
Compile = Annotated[str | None, make_choice_option("compile", "Whether to compile the fused step.")]
Precision = Annotated[str | None, make_choice_option("precision", "The compute dtype.")]
Assignments = Annotated[
    list[str] | None,
    Option("--set", help="Set any setting in docs/reference/settings.md. May be repeated.", metavar="NAME=VALUE"),
]
TaskFormat = Annotated[
    str | None, Option(help="label-studio writes tasks with pre-annotations to a .json --out.", metavar="NAME")
]
RunDirectory = Annotated[Path, Argument(help="The directory of a finished run.", metavar="RUN")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace an output file that was edited, or that this command did not write.")
]


def print_status(output_path: str, message: str) -> None:
    """Print `message` to standard output, or to standard error if `output_path` is standard output."""
    from ds3l_fast.standalone.files import is_standard_stream  # it would slow down `--help`

    print(message, file=sys.stderr if is_standard_stream(Path(output_path), 1) else sys.stdout)
