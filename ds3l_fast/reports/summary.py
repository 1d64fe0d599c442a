"""A run's result as text, for the terminal and for the HTML report."""

import math
import shutil
import statistics
import sys
import textwrap
from typing import Any

from ds3l_fast.core.fallbacks import OPTIMIZATIONS
from ds3l_fast.core.formatting import format_count, quote_path
from ds3l_fast.runs.pool import has_directory_source, has_embedding_table
from ds3l_fast.runs.run import Run

MAX_LISTED_ITEMS = 6  # classes or clusters on one line
LABEL_WIDTH = 19
MAX_FALSE_REJECTION_RATE = 0.2  # on seen-class test images. A higher rate is reported as a problem
MIN_MEDIAN_LABEL_COUNT = 10  # per class. With fewer, the summary asks for more labels
MIN_POOL_SIZE = 20  # in a smaller pool, an unseen class rarely forms a cluster
MIN_RELIABLE_LABEL_COUNT = 200  # with fewer held-out labels, a difference of one or two points is noise
MIN_DECISIVE_IMAGE_COUNT = 3  # the net number of held-out images by which one model must beat the other
# The minimum probability that DS3L beats the supervised baseline, for each conclusion.
CONCLUSIONS = (
    (0.95, "The unlabeled pool helped"),
    (0.7, "The unlabeled pool probably helped"),
    (0.3, "It is unclear whether the unlabeled pool helped"),
    (0.0, "The unlabeled pool probably did not help"),
)


def format_summary(run: Run) -> str:
    """Return the terminal summary of `run`. Text is wrapped only on a terminal, and commands are never wrapped."""
    width = max(shutil.get_terminal_size().columns - LABEL_WIDTH, 40) if sys.stdout.isatty() else sys.maxsize
    entries = describe_outcome(run) | {"Problems": "\n".join(list_problems(run.result))} | describe_details(run)
    lines_by_label = {
        label: [line for item in text.split("\n") for line in textwrap.wrap(item, width, break_on_hyphens=False)]
        for label, text in entries.items()
    }
    lines_by_label["Report"] = [str(run.path / "report.html")]
    commands = list_next_commands(run, quote_path(run.path))
    lines_by_label["Next"] = [f"{command}  # {purpose}" for command, purpose in commands.items()]
    return "\n".join(
        f"{'' if index else label + ':':{LABEL_WIDTH}}{line}"
        for label, lines in lines_by_label.items()
        for index, line in enumerate(lines)
    )


def describe_outcome(run: Run) -> dict[str, str]:
    """Return the accuracy of `run` and its numbers of accepted and rejected images, as text by label."""
    result = run.result
    if not run.config["classes"]:
        sizes = _join_truncated([f"{cluster['images']:,}" for cluster in result["groups"]], "cluster")
        return {
            "Classes": "none yet. Name some clusters or label the suggested images, and train again.",
            "Clusters": f"{format_count(result['pool_images'], 'image')}, in clusters of {sizes}",
        }
    estimate, test_metrics = _describe_expected_accuracy(result["pool_accuracy"]), _describe_test_metrics(run)
    entries = test_metrics | estimate if run.settings.is_benchmark else estimate | test_metrics
    rejected_count, pool_count = result["unseen_images"], result["pool_images"]
    classes = sorted(result["per_class"], key=lambda row: -row["pool"])
    class_counts = _join_truncated([f"{row['pool']:,} as {row['class']}" for row in classes], "class")
    entries["Accepted"] = f"{pool_count - rejected_count:,} of {format_count(pool_count, 'pool image')}: {class_counts}"
    rejected = f"{rejected_count:,} ({rejected_count / pool_count:.1%})"
    if clusters := result["groups"]:
        sizes = _join_truncated([f"{cluster['images']:,}" for cluster in clusters], "cluster")
        rejected += f", in clusters of {sizes}" if len(clusters) > 1 else ", in one cluster"
    return entries | {"Rejected as OOD": rejected}


def list_problems(result: dict[str, Any]) -> list[str]:
    """Return a sentence for each likely problem with the labels or the pool, given the content of result.json."""
    problems = [_describe_cluster_match(match) for match in result["doubts"][:1]]  # later matches are rarely correct
    if (rejection_rate := result["test_seen_rejected"] or 0) > MAX_FALSE_REJECTION_RATE:
        problems.append(f"{rejection_rate:.0%} of the seen-class test images were rejected. Label more of the pool.")
    if issue_count := result["label_issues"]:
        problems.append(f"{format_count(issue_count, 'label')} may be wrong: see label_issues.csv.")
    label_counts = [row["labeled"] for row in result["per_class"]]
    if label_counts and (label_count := statistics.median_low(label_counts)) < MIN_MEDIAN_LABEL_COUNT:
        problems.append(
            f"The median class has only {format_count(label_count, 'label')}, so part of a class may be rejected or "
            "misclassified. Add labels: ds3l suggest selects the most useful images."
        )
    if result["pool_images"] < MIN_POOL_SIZE:
        problems.append(
            f"A pool of {format_count(result['pool_images'], 'image')} is too small to detect unseen classes reliably."
        )
    return problems


def describe_details(run: Run) -> dict[str, str]:
    """Return the model selection, OOD metrics, skipped files, fallbacks and duration of `run`, as text by label."""
    result, entries = run.result, {}
    if result["guard"]:
        entries["Selected model"] = _describe_model_selection(result["guard"], _has_pool_labels(run))
    if has_directory_source(run) and result["test_sorted_right"] is not None:
        entries |= _describe_test_accuracy(result)
    if result["auc"]:
        entries["OOD AUROC"] = ", ".join(f"{name} {value:.2%}" for name, value in result["auc"].items())
    if duplicate_count := result["duplicate_images"]:
        entries["Duplicates"] = f"{format_count(duplicate_count, 'pool image')}: see duplicate_of in scores.csv"
    if result["skipped_images"]:
        entries["Skipped"] = f"{format_count(result['skipped_images'], 'file')}, listed in skipped.csv"
    titles = {name: optimization.title for name, optimization in OPTIMIZATIONS.items()}
    titles["device"] = "the GPU for the backbone"
    if run.dropped:
        entries["Fallbacks"] = "; ".join(
            f"disabled {titles.get(name, name)} ({reason})" for name, reason in run.dropped.items()
        )
    entries["Time"] = f"{result['seconds']:,.0f} s"
    if result["compile_seconds"] >= 0.5 and not has_directory_source(run):
        entries["Time"] += f", of which {result['compile_seconds']:,.0f} s compiling"
    return entries


def list_next_commands(run: Run, run_argument: str) -> dict[str, str]:
    """Return the commands that apply to `run`, each with its purpose. `run_argument` stands for its directory."""
    if run.settings.is_benchmark or not has_directory_source(run):
        return {f"ds3l eval-ood {run_argument}": "tabulate the OOD detection metrics"} if run.result["auc"] else {}
    commands = {}
    if has_embedding_table(run):
        commands[f"ds3l review {run_argument}"] = "label and correct in a browser"
        commands[f"ds3l suggest {run_argument} --out next.csv"] = "select the images to label next"
    if not run.config["classes"]:
        return commands | {f"ds3l sort {run_argument} --out sorted": "copy the images into one directory per cluster"}
    return commands | {
        f"ds3l suggest {run_argument} --random --out sample.csv": "draw a sample for ds3l audit",
        f"ds3l sort {run_argument} --out sorted": "copy the pool into class directories; see also --min-precision",
    }


def _describe_cluster_match(match: dict[str, Any]) -> str:
    return (
        f"Rejected cluster {match['group']} ({format_count(match['images'], 'image')}) may belong to its nearest "
        f"class, {match['class']}, which has {format_count(match['filed'], 'accepted image')}. If so, the labels of "
        "that class are atypical: label a few images of the cluster."
    )


def _describe_expected_accuracy(estimate: dict[str, Any] | None) -> dict[str, str]:
    if estimate is None:
        return {}
    if estimate["unknown_reason"]:
        text = f"not known for the pool: {estimate['unknown_reason']}"
    else:
        low, high = math.floor(100 * estimate["low"]), math.ceil(100 * estimate["high"])
        text = f"{estimate['expected']:.0%} of the pool (likely range: {low}% to {high}%)"
    return {"Expected accuracy": f"{text}. ds3l audit measures it."}


def _describe_test_accuracy(result: dict[str, Any]) -> dict[str, str]:
    if result["test_accuracy"] is None:
        return {}
    text = f"{result['test_accuracy']:.2%}"
    if result["guard"]:
        text += f" (DS3L {result['ds3l_test_accuracy']:.2%}, supervised {result['supervised_test_accuracy']:.2%})"
    return {"Test accuracy": text}


def _describe_test_metrics(run: Run) -> dict[str, str]:
    """A directory leads with open-set accuracy, and a built-in dataset with the paper's closed-set accuracy."""
    result, closed_set = run.result, _describe_test_accuracy(run.result)
    if result["test_sorted_right"] is None:
        return closed_set
    breakdown = []
    if result["test_accuracy"] is not None:
        accuracy, rejection_rate = result["test_accuracy"], result["test_seen_rejected"]
        breakdown.append(f"seen classes: accuracy {accuracy:.1%}, {rejection_rate:.1%} rejected")
    if result["test_unseen_rejected"] is not None:
        breakdown.append(f"unseen classes: {result['test_unseen_rejected']:.1%} rejected")
    text = f"{result['test_sorted_right']:.1%} of the test images ({'; '.join(breakdown)})"
    if untested_classes := [row["class"] for row in result["per_class"] if not row["test"]]:
        text += f". There are no test images of {_join_truncated(untested_classes, 'class')}"
    open_set = {"Open-set accuracy": text}
    return open_set if has_directory_source(run) else closed_set | open_set


def _describe_model_selection(selection: dict[str, Any], has_pool_labels: bool) -> str:
    """Describe `selection`, the entry `guard` of result.json.

    If `has_pool_labels` is true, the labels may have been selected by active learning, and not at random.
    """
    model = {"ds3l": "the DS3L model", "supervised": "the supervised baseline"}.get(selection["delivered"])
    model = model or f"an ensemble of the DS3L model (weight {selection['ds3l_share']:.0%}) and the supervised baseline"
    ds3l_accuracy, baseline_accuracy = selection["ds3l_accuracy"], selection["supervised_accuracy"]
    if ds3l_accuracy is None:
        return f"{model}. There are too few labels to tell whether the unlabeled pool helped."
    image_count, win_probability = selection["images"], selection["chance_ds3l_better"]
    is_cross_validated, is_small_sample = selection["held_out"] != "val", image_count < MIN_RELIABLE_LABEL_COUNT
    if round(abs(ds3l_accuracy - baseline_accuracy) * image_count) < MIN_DECISIVE_IMAGE_COUNT:
        win_probability = 0.5
    elif is_cross_validated and (has_pool_labels or is_small_sample):
        win_probability = min(win_probability, 0.9)
    conclusion = next(text for min_probability, text in CONCLUSIONS if win_probability >= min_probability)
    images = "cross-validated labels" if is_cross_validated else "validation images"
    text = (
        f"{model}. {conclusion}: on {image_count:,} {images}, DS3L scored {ds3l_accuracy:.0%} "
        f"and the baseline {baseline_accuracy:.0%}."
    )
    if is_cross_validated and has_pool_labels:
        return f"{text} The labels are not a random sample, so this is not the accuracy on the pool."
    return f"{text} The sample is small, so the estimate is rough." if is_small_sample else text


def _has_pool_labels(run: Run) -> bool:
    return has_embedding_table(run) and bool((run.embedding_table.labels[run.embedding_table.in_pool] >= 0).any())


def _join_truncated(items: list[str], noun: str) -> str:
    if len(items) <= MAX_LISTED_ITEMS + 1:
        return ", ".join(items)
    return f"{', '.join(items[:MAX_LISTED_ITEMS])} and {format_count(len(items) - MAX_LISTED_ITEMS, f'more {noun}')}"
