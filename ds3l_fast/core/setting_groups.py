"""The declaration of each setting: its default, its allowed values and its description for the reference docs."""

import math
import pkgutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

NON_NEGATIVE, POSITIVE_COUNT, BATCH_SIZE = (0, math.inf), (1, math.inf), (2, 65_536)
FRACTION, FRACTION_BELOW_ONE, DECAY = (0, 1), (0, 0.999), (0, 0.99999)
# Each base method is one module. They are listed and not imported, so that `--help` does not import torch.
METHOD_MODULES = pkgutil.iter_modules([str(Path(__file__).parent.parent / "solvers/iterative/methods")])
BASE_METHODS = (
    *(module.name.replace("_", "-") for module in METHOD_MODULES if module.name != "protocol"),
    "supervised",
)


def declare_setting[T](
    default: T,
    description: str,
    value_range: tuple[float, float] = NON_NEGATIVE,
    choices: tuple[str, ...] = (),
    **traits: Any,
) -> T:
    """Return a dataclass field whose metadata describes a setting.

    Args:
        default: The value unless a preset or the caller sets another.
        description: Markdown for the reference docs.
        value_range: The inclusive bounds of a numeric setting.
        choices: The allowed values of a string setting. Empty allows any.
        **traits: Further metadata, from which `core.settings` derives its lists of settings:
            closed_form: Passing the setting does not select the iterative solver.
            path: The value can be a path to data.
            subset: The value locates one subset of the split.
            mutable_on_resume: A resumed run may change the value.
            incidental: Runs that differ only in such settings are repeats of one experiment.
            auto_value: The value that is replaced by a concrete one when the run starts.
            legacy_default: The value in runs that predate the setting. Required if a preset sets another.
    """
    metadata = {"description": description, "range": value_range, "choices": choices} | traits
    return field(default=default, metadata=metadata)


def declare_path(description: str, **traits: Any) -> str:
    """Data may move before a resume, because its content is compared instead of its path."""
    return declare_setting("", description, closed_form=True, path=True, mutable_on_resume=True, **traits)


# Only `Settings`, which inherits the groups, has methods. Generating them for each group would slow down `--help`.
@dataclass(frozen=True, init=False, repr=False, eq=False)
class DataSettings:
    """Data"""

    source: str = declare_path(
        "A built-in dataset (`digits`, `mnist`, `fashion-mnist`, `svhn`, `cifar10`, `cifar100`) or a directory of "
        "images"
    )
    labeled: str = declare_path(
        "The labeled images, as class directories or a CSV of path and label. By default found in `source`", subset=True
    )
    sheets: tuple[str, ...] = declare_setting(
        (),
        "Further label tables, as CSV or Label Studio's JSON. A later one overrides an earlier one and the class "
        "directories, and the CSV of `labeled` overrides them all",
        closed_form=True,
        mutable_on_resume=True,
    )
    keep_classes: str = declare_setting(
        "",
        "Comma-separated labels that are classes although they look like placeholders, as `NA` does, or like "
        "spellings of one number",
        closed_form=True,
    )
    leaf_classes: bool = declare_setting(
        False, "Take an image's class from its innermost directory, and not from the top-level one", closed_form=True
    )
    unlabeled: str = declare_path("The directory of unlabeled images. By default found in `source`", subset=True)
    val: str = declare_path("Validation images for model selection, in the same forms as `labeled`", subset=True)
    test: str = declare_path("Test images, used only for evaluation, in the same forms as `labeled`", subset=True)
    subject_pattern: str = declare_setting(
        "",
        "A regular expression searched in each image's id. Its first group names the subject (an event, patient or "
        "object). Images of one subject stay in one cross-validation fold",
        closed_form=True,
    )
    data_dir: str = declare_path(
        "The directory of the built-in datasets' official files. Missing datasets are downloaded to it. "
        "By default `DS3L_DATA`, or else `data/` in the cache directory",
        incidental=True,
    )
    ratio: float = declare_setting(
        0.6,
        "The fraction of the pool that comes from unseen classes, for a built-in dataset or with `seen_classes`",
        FRACTION,
        closed_form=True,
    )
    seen_classes: str = declare_setting(
        "",
        "The comma-separated classes that get labels in a [benchmark](../guide/protocol.md). With it, `source` may be "
        "a directory of class directories. By default those of the built-in dataset",
        closed_form=True,
    )
    labels_per_class: int = declare_setting(
        0,
        "The number of labeled images of each seen class in a benchmark. 0 is the dataset's default",
        closed_form=True,
    )
    pool_size: int = declare_setting(
        0, "The number of images in a benchmark's pool at `ratio=0`. 0 is the dataset's default", closed_form=True
    )
    protocol: str = declare_setting(
        "fixed-pool",
        "How a benchmark's pool reaches `ratio`: `fixed-pool` replaces seen images by unseen ones, as in the paper, "
        "and `fixed-seen` keeps the seen images and adds unseen ones",
        choices=("fixed-pool", "fixed-seen"),
        closed_form=True,
    )
    image_size: int = declare_setting(
        32, "The side, in pixels, of the square that image files are resized to", (8, 1024), closed_form=True
    )
    channels: str = declare_setting(
        "",
        "One to three bands or pages, counted from 1, that are read as gray or as red, green and blue, as in `4,3,2`. "
        "Required for a grayscale TIFF with more than three",
        closed_form=True,
    )
    white_level: int = declare_setting(
        0, "The value that is white in images with more than 8 bits. 0 infers it from the images", closed_form=True
    )
    color_correction: bool = declare_setting(
        True,
        "Convert images with an ICC profile to sRGB, and show light drawings with a transparent background on black",
        closed_form=True,
        legacy_default=False,
    )


@dataclass(frozen=True, init=False, repr=False, eq=False)
class RunSettings:
    """Run"""

    base: str = declare_setting(
        "fixmatch",
        "The semi-supervised method whose per-image loss DS3L weights. `supervised` ignores the unlabeled images. "
        "It may also name a registered method or an importable module",
        choices=BASE_METHODS,
    )
    weights: str = declare_setting(
        "learned",
        "The weights of unlabeled images: `learned` is DS3L, `uniform` is the base method alone, and `oracle` uses "
        "the true seen/unseen status (where it is known, as in a benchmark)",
        choices=("learned", "uniform", "oracle"),
        closed_form=True,
    )
    preset: str = declare_setting(
        "quick",
        "The set of defaults for all other settings: `paper` follows the paper, `quick` trains briefly, and `full` "
        "spends more compute for accuracy",
        choices=("paper", "quick", "full"),
        closed_form=True,
    )
    solver: str = declare_setting(
        "steps",
        "`steps` trains by gradient descent. `exact` fits a classifier to frozen features in closed form; it is the "
        "default for a frozen backbone, unless a setting that only `steps` reads is given",
        choices=("exact", "steps"),
        closed_form=True,
    )
    engine: str = declare_setting(
        "fused",
        "The implementation of the training step: `fused` is optimized, and `reference` is the eager PyTorch version "
        "that it is checked against",
        choices=("fused", "reference"),
    )
    steps: int = declare_setting(1000, "The number of optimizer steps for each trained model", POSITIVE_COUNT)
    seed: int = declare_setting(
        0,
        "The random seed of the data split, the initial parameters and the batches",
        (0, 2**32 - 1),
        closed_form=True,
        incidental=True,
    )
    device: str = declare_setting(
        "auto",
        "`auto`, `cpu`, `cuda`, `cuda:N` or `mps`. An Apple GPU (`mps`) runs only a frozen backbone",
        closed_form=True,
        mutable_on_resume=True,
        incidental=True,
    )
    precision: str = declare_setting(
        "mixed",
        "The compute dtype. `mixed` is bfloat16 where the hardware supports it and float32 elsewhere, and int8 for "
        "the default backbone on a CPU. Parameters stay in float32 unless this is `float64`. The reference engine "
        "never uses bfloat16, and float32 is never TF32",
        choices=("mixed", "float32", "bfloat16", "float64"),
        closed_form=True,
    )
    compile: str = declare_setting(
        "auto",
        "Whether to compile the fused step. `auto` compiles if the estimated saving exceeds the compile time",
        choices=("auto", "on", "off"),
        closed_form=True,
        incidental=True,
        auto_value="auto",
    )
    kernels: bool = declare_setting(True, "Use the Triton kernels on a CUDA GPU", closed_form=True)
    cuda_graph: bool = declare_setting(
        True, "Replay the training step as a CUDA graph (single-process runs only)", closed_form=True
    )
    cuda_streams: int = declare_setting(
        16, "The number of CUDA streams on which that graph runs independent operators", (1, 24), closed_form=True
    )
    threads: int = declare_setting(
        0, "The number of CPU threads; 0 uses torch's", (0, 1024), closed_form=True, incidental=True, auto_value=0
    )
    checkpoint_every: int = declare_setting(
        0,
        "The number of steps between checkpoints; 0 saves one every minute",
        closed_form=True,
        mutable_on_resume=True,
        incidental=True,
    )
    guard: bool = declare_setting(
        False,
        "Compare DS3L with the supervised baseline on held-out labels, and select the final model accordingly. "
        "True by default for your own data",
        closed_form=True,
    )
    tensorboard: bool = declare_setting(
        False,
        "Also write metrics to `tensorboard/` in the run directory. Requires the tensorboard package",
        closed_form=True,
        mutable_on_resume=True,
        incidental=True,
    )


@dataclass(frozen=True, init=False, repr=False, eq=False)
class ModelSettings:
    """Model and optimizer"""

    model: str = declare_setting(
        "small",
        "The architecture: `cnn` (the paper's), `wrn-D-W` (a wide ResNet of depth D and width W), `small` or `deep` "
        "(for 32 px photos), `strided` (for digits), or a timm model name. `small-W`, `deep-W` and `strided-W` set "
        "the width",
        closed_form=True,
    )
    init: str = declare_setting(
        "pretrained",
        "The initial weights of a timm model: `pretrained`, `random` or the path of a weights file",
        closed_form=True,
        mutable_on_resume=True,
    )
    finetune: bool = declare_setting(
        True,
        "Train the backbone. False, the default for a pretrained backbone, freezes it and caches its features",
        closed_form=True,
    )
    labeled_batch: int = declare_setting(50, "Labeled images per step, summed over all processes", BATCH_SIZE)
    unlabeled_batch: int = declare_setting(50, "Unlabeled images per step, summed over all processes", BATCH_SIZE)
    optimizer: str = declare_setting(
        "adam",
        "The classifier's optimizer. `adam` is AdamW. `muon` uses Muon for convolutions and AdamW for the rest",
        choices=("adam", "sgd", "muon"),
    )
    lr: float = declare_setting(3e-3, "The classifier's peak learning rate")
    muon_pace: float = declare_setting(10.0, "Muon's learning rate, as a multiple of `lr`")
    lr_schedule: str = declare_setting(
        "trapezoid",
        "The learning rate schedule. `trapezoid` warms up for 5% of the steps and decays over the last 60%. "
        "`step` multiplies the rate by 0.2 after 80% of the steps. `cosine` anneals it to 0, with no warm-up",
        choices=("trapezoid", "constant", "step", "cosine"),
    )
    momentum: float = declare_setting(0.9, "The momentum, which is also Adam's β₁ (β₂ is 0.99)", FRACTION_BELOW_ONE)
    weight_decay: float = declare_setting(0.05, "The weight decay: an L2 penalty for SGD, and decoupled otherwise")
    label_smoothing: float = declare_setting(0.1, "The smoothing of labels and pseudo-labels", FRACTION_BELOW_ONE)
    average_decay: float = declare_setting(
        0.99, "The decay of the parameters' exponential moving average (EMA), which is Mean Teacher's teacher", DECAY
    )
    averaged: bool = declare_setting(
        True, "Use the EMA parameters as the final model, with BatchNorm statistics from the labeled images"
    )
    mirrored: bool = declare_setting(
        False, "At inference, average the outputs for each image and its horizontal flip", legacy_default=False
    )


@dataclass(frozen=True, init=False, repr=False, eq=False)
class LossSettings:
    """Augmentation and losses"""

    augment: str = declare_setting(
        "photos",
        "The type of augmentation: flips, affine transforms and color jitter for `photos`, the same without flips for "
        "`images`, warps for `digits`, noise and masking for `signals`, and dropout for `features`. `transform` marks "
        "a run with the caller's own",
        choices=("photos", "images", "digits", "signals", "features", "none", "transform"),
    )
    shift: float = declare_setting(2.0, "The maximum translation in the weak augmentation, in pixels")
    noise: float = declare_setting(0.0, "The standard deviation of Gaussian noise in the weak augmentation")
    zca: bool = declare_setting(False, "Apply global contrast normalization and ZCA whitening (images up to 64 px)")
    labeled_strength: float = declare_setting(
        1.0,
        "The magnitude of the strong augmentation (rotation, zoom, shear, cutout and others) of labeled images. "
        "0 applies only the weak augmentation",
    )
    student_strength: float = declare_setting(
        1.0, "The magnitude of the strong augmentation of unlabeled images. FixMatch treats 0 as 1"
    )
    coefficient: float = declare_setting(1.0, "The multiplier of the unsupervised loss")
    start: float = declare_setting(
        0.2,
        "The fraction of the steps that are supervised only, before the unsupervised loss starts",
        FRACTION_BELOW_ONE,
    )
    ramp: float = declare_setting(0.0, "The fraction of the steps over which the unsupervised loss ramps up", FRACTION)
    threshold: float = declare_setting(0.8, "The minimum confidence of a pseudo-label", FRACTION)
    ensemble_decay: float = declare_setting(0.6, "The decay α of Temporal Ensembling's average of predictions", DECAY)
    vat_epsilon: float = declare_setting(6.0, "The L2 norm of VAT's perturbation of the normalized image")
    vat_sharpening: float = declare_setting(
        0.0,
        "If positive, VAT perturbs the strongly augmented image, and its target is the prediction for the weakly "
        "augmented one raised to this power",
        (0, 8),
    )
    rotation: float = declare_setting(0.0, "The multiplier of a rotation-prediction loss on unlabeled images")
    graph_targets: float = declare_setting(
        0.0, "The fraction of each pseudo-label target that comes from label propagation on the kNN graph", FRACTION
    )


@dataclass(frozen=True, init=False, repr=False, eq=False)
class WeightNetSettings:
    """Weighting network"""

    meta_every: int = declare_setting(
        1, "The number of steps between meta-steps, which update the weighting network; 0 never updates it"
    )
    outer_holdout: float = declare_setting(
        0.0,
        "The fraction of each class's labeled images that is reserved for the outer loss, and not trained on",
        (0, 0.9),
    )
    outer_val: bool = declare_setting(
        False,
        "Take the outer loss on the validation images, if there are any and `outer_holdout` is 0. With `guard` it "
        "gets half of them, and model selection gets the other half",
    )
    gate_input: str = declare_setting(
        "graph",
        "The weighting network's input: `graph` is the kNN graph's `seen_score`, `negated-graph` is its negation "
        "(for ablations), `softmax` is the class probabilities, as in the paper, `loss` is the image's unsupervised "
        "loss, and `embedding` is its embedding at the last graph refresh",
        choices=("graph", "negated-graph", "softmax", "loss", "embedding"),
    )
    gate_model: str = declare_setting(
        "builtin",
        "`module` marks a run with the caller's own `weight_net`, which ignores the next three settings",
        choices=("builtin", "module"),
    )
    gate_hidden: int = declare_setting(
        0, "The number of hidden units in the weighting network; 0 makes it a sigmoid of a linear function"
    )
    gate_slope: float = declare_setting(1.0, "The initial slope of a linear weighting network", (-100, 100))
    gate_bias: float = declare_setting(
        0.0,
        "The initial bias of a linear weighting network. Negative values start with small weights",
        (-100, 100),
        legacy_default=0.0,
    )
    gate_lr: float = declare_setting(0.03, "The learning rate of the weighting network's Adam optimizer")
    gate_normalise: bool = declare_setting(
        True, "Divide each batch's weights by their mean, and normalize the scale of their meta-gradients"
    )
    focus: float = declare_setting(
        0.9,
        "The fraction of unlabeled images that are sampled in proportion to their weights, instead of uniformly",
        FRACTION_BELOW_ONE,
    )


@dataclass(frozen=True, init=False, repr=False, eq=False)
class GraphSettings:
    """Nearest-neighbor graph"""

    graph_refreshes: int = declare_setting(4, "The number of times that training builds the kNN graph", POSITIVE_COUNT)
    graph_neighbours: int = declare_setting(10, "The number of neighbors of each image", POSITIVE_COUNT)
    graph_keep: float = declare_setting(
        0.99, "The α of label propagation: the fraction of a label's score retained over one edge", FRACTION_BELOW_ONE
    )
    graph_whitening: float = declare_setting(
        0.25, "The exponent with which embeddings are whitened, from 0 (none) to 0.5 (full)", FRACTION
    )
    graph_agreement: float = declare_setting(
        1.0,
        "The exponent of class purity in `seen_score`: 0 sums the propagated scores of all classes, 1 takes the "
        "largest, and higher values penalize mixed classes further",
    )
