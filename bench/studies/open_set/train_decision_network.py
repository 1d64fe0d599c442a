"""Train the closed-form solver's decision network on simulated tasks, and overwrite its weights in this checkout.

The tasks are fitted with the current weights, which choose the suggestions and the corrections. Their examples are
kept in EXAMPLES, so that several processes can add to it (`--epochs 0`), each with its own `--first-seed`.

Usage: python -m ds3l_fast.bench.studies.open_set.train_decision_network DATA EXAMPLES
"""

import random
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor

from ds3l_fast.bench.studies.open_set.features import build_extractor
from ds3l_fast.bench.studies.open_set.random_tasks import LabelingState, generate_states
from ds3l_fast.bench.studies.open_set.tasks import OPEN_SET_COLLECTIONS, build_parser, load_collection
from ds3l_fast.core.labels import UNLABELED
from ds3l_fast.ood.knn_graph import KnnGraph
from ds3l_fast.solvers.closed_form import decision_network
from ds3l_fast.solvers.closed_form.embedding_index import concatenate_batches
from ds3l_fast.solvers.closed_form.evidence import Evidence
from ds3l_fast.solvers.closed_form.model import apply_heads, apply_readout, embed_features

WIDTH, IMAGES_PER_EXAMPLE = 24, 400
BATCH_SIZE, LEARNING_RATE, WEIGHT_DECAY, MAX_GRADIENT_NORM = 4, 6e-3, 0.1, 4.0
MAX_LOSS = 12.0  # of one image, whose true class may be wrong
Example = dict[str, Tensor]


def make_example(state: LabelingState) -> Example:
    """Return the network's inputs for `state`, with the true columns of a sample of its unlabeled and new images."""
    index, is_new = state.result.embedding_index, torch.ones(len(state.new_features), dtype=torch.bool)
    rows = torch.cat([state.labels == UNLABELED, is_new]).nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:IMAGES_PER_EXAMPLE]]
    batches = [index.images, embed_features(index.space, state.new_features)] if is_new.any() else [index.images]
    images, truth = concatenate_batches(batches).select_rows(rows), state.truth[rows]
    logits, kernel_output = apply_heads(state.result.model.decision, images.embedding, images.principal)
    return state.result.evidence._asdict() | {
        "neighbors": images.nodes,
        "neighbor_weights": images.weights,
        "logits": logits,
        "kernel_output": kernel_output,
        "targets": truth.where(truth >= 0, logits.shape[1] - 1),
    }


def initialize_weights(examples: list[Example]) -> dict[str, Tensor]:
    """Return random weights, and the means and standard deviations of the statistics in `examples`."""
    statistics = {
        "node": torch.cat([example["node_statistics"][::10] for example in examples]),
        "pair": torch.cat([e["pair_statistics"][:, e["has_labels"]].flatten(0, 1)[:300] for e in examples]),
    }
    node_width, pair_width = (values.shape[1] for values in statistics.values())
    input_widths = {"pair": pair_width, "summary": node_width, "cluster": WIDTH, "class": 4 * WIDTH}
    for block in range(decision_network.BLOCK_COUNT):
        multiples = {"pair": 2, "cluster": 1, "class": 3, "output": 1}
        input_widths |= {f"{block}.{name}": multiple * WIDTH for name, multiple in multiples.items()}
    input_widths |= {"state": node_width + WIDTH, "image": 4, "hidden": WIDTH}
    weights: dict[str, Tensor] = {}
    for name, input_width in input_widths.items():
        layer = torch.nn.Linear(input_width, WIDTH, bias=name != "image")
        weights |= {f"{name}.{kind}": parameter for kind, parameter in layer.named_parameters()}
    for name, output_width in ("logit", 1), ("output", 2):  # the untrained network leaves the heads' logits unchanged
        weights[f"{name}.weight"] = torch.zeros(output_width, WIDTH, requires_grad=True)
        weights[f"{name}.bias"] = torch.zeros(output_width, requires_grad=True)
    for name, values in statistics.items():
        weights |= {f"{name}.mean": values.mean(0), f"{name}.std": values.std(0) + 1e-3}
    return weights


def predict_log_probabilities(weights: dict[str, Tensor], example: Example) -> Tensor:
    """Return [images, columns] for `example`. The last column is the outcome "unseen"."""
    readout = decision_network.compute_readout(weights, Evidence(*(example[name] for name in Evidence._fields)))
    neighbors = KnnGraph(example["neighbors"], example["neighbor_weights"])
    logits, log_odds = apply_readout(readout, neighbors, example["logits"], example["kernel_output"])
    seen = F.logsigmoid(log_odds)[:, None] + logits.log_softmax(1)
    return torch.cat([seen[:, :-1], torch.logaddexp(seen[:, -1], F.logsigmoid(-log_odds))[:, None]], 1)


def compute_loss(weights: dict[str, Tensor], example: Example) -> Tensor:
    """Return the mean negative log likelihood of the true outcomes. An example with few images counts less."""
    losses = F.nll_loss(predict_log_probabilities(weights, example), example["targets"], reduction="none")
    return losses.clamp(max=MAX_LOSS).sum() / max(len(losses), 40)


def train_network(examples: list[Example], epoch_count: int, seed: int = 0) -> dict[str, Tensor]:
    """Return the weights after `epoch_count` passes over `examples`."""
    torch.manual_seed(seed)
    weights = initialize_weights(examples)
    parameters = [tensor for tensor in weights.values() if tensor.requires_grad]
    batches = torch.cat([torch.randperm(len(examples)) for _ in range(epoch_count)]).split(BATCH_SIZE)
    optimizer = torch.optim.AdamW(parameters, weight_decay=WEIGHT_DECAY, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, len(batches) + 1, pct_start=0.1)
    for batch in batches:
        optimizer.zero_grad()
        torch.stack([compute_loss(weights, examples[index]) for index in batch]).sum().backward()
        torch.nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM, foreach=True)
        optimizer.step()
        scheduler.step()
    return {name: tensor.detach() for name, tensor in weights.items()}


def main() -> None:
    parser = build_parser(
        __doc__, seeds=1500, collections=[*2 * [*OPEN_SET_COLLECTIONS, "cifar100"], "cifar10", "mnist"]
    )
    parser.add_argument("examples", type=Path)
    parser.add_argument("--epochs", type=int, default=16)
    parser.set_defaults(first_seed=1000)
    arguments = parser.parse_args()
    extractor = build_extractor(arguments.backbone, arguments.precision)
    collections = {name: load_collection(arguments.data, name, extractor) for name in set(arguments.collections)}
    names = [*arguments.collections, "gaussian"]
    arguments.examples.mkdir(parents=True, exist_ok=True)
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
        name = names[seed % len(names)]
        other = collections[random.Random(seed).choice(sorted(set(collections) - {name}))]
        for round_index, state in enumerate(generate_states(collections.get(name), other, seed)):
            example = {key: tensor.contiguous() for key, tensor in make_example(state).items()}
            save_file(example, arguments.examples / f"{round_index}_{name}_{seed}.safetensors")
    if arguments.epochs:
        examples = [load_file(path) for path in sorted(arguments.examples.glob("*.safetensors"))]
        save_file(train_network(examples, arguments.epochs), decision_network.WEIGHTS_PATH)


if __name__ == "__main__":
    main()
