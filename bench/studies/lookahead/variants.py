"""The weighting variants under comparison, and a trainer whose weighting network has several inputs."""

from dataclasses import dataclass, field, replace
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from ds3l_fast.bench.studies.lookahead.pools import LookaheadTask
from ds3l_fast.core.fallbacks import FallbackLog
from ds3l_fast.core.settings import CUSTOM_MODULE, TENSOR_SOURCE, SettingOverrides, Settings
from ds3l_fast.data.split import ImageDataset
from ds3l_fast.models import scoring
from ds3l_fast.models.classifier import FROZEN_LR_SCALE, NeuralClassifier
from ds3l_fast.models.timm_backbone import LinearHead
from ds3l_fast.solvers import presets
from ds3l_fast.solvers.iterative import engine_selection
from ds3l_fast.solvers.iterative.trainer import Trainer
from ds3l_fast.solvers.iterative.weight_net import WeightNet

SIGNAL_COUNT, HIDDEN_SIZE = 4, 16


@dataclass(frozen=True)
class WeightingVariant:
    options: SettingOverrides = field(default_factory=dict)
    uses_all_signals: bool = False  # use every column of `_compute_signals`, and a hidden layer
    uses_extra_labels: bool = False  # take the outer loss on labels that the network never trains on


HIGH_INITIAL_WEIGHTS = {"gate_bias": 0.0, "gate_normalise": True}  # as in the from-scratch presets
# The mean weight is below the clamp of the normalization, so the weights stay near zero.
ZERO_INITIAL_WEIGHTS = {"gate_bias": -6.0, "gate_normalise": True}
FIXED = {"meta_every": 0}
BEST_FIXED = "Fixed, low"  # selected on the tuning seeds
VARIANTS = {
    "Supervised": WeightingVariant({"base": "supervised"}),
    "Uniform": WeightingVariant(HIGH_INITIAL_WEIGHTS | {"weights": "uniform"}),
    "Uniform, scaled by 0.1": WeightingVariant(HIGH_INITIAL_WEIGHTS | {"weights": "uniform", "coefficient": 0.1}),
    "Fixed, high": WeightingVariant(HIGH_INITIAL_WEIGHTS | FIXED),
    BEST_FIXED: WeightingVariant(FIXED),
    "Fixed, low and steeper": WeightingVariant(FIXED | {"gate_slope": 4.0, "gate_bias": -6.0}),
    "Learned, from high": WeightingVariant(HIGH_INITIAL_WEIGHTS),
    "Learned, from low (the default)": WeightingVariant(),
    "Four inputs, from high": WeightingVariant(HIGH_INITIAL_WEIGHTS, uses_all_signals=True),
    "Four inputs, from near zero": WeightingVariant(ZERO_INITIAL_WEIGHTS, uses_all_signals=True),
    "The same, with 30 extra labels per class": WeightingVariant(
        ZERO_INITIAL_WEIGHTS, uses_all_signals=True, uses_extra_labels=True
    ),
    "Oracle": WeightingVariant(HIGH_INITIAL_WEIGHTS | {"weights": "oracle"}),
    "Oracle, scaled by 0.3": WeightingVariant(HIGH_INITIAL_WEIGHTS | {"weights": "oracle", "coefficient": 0.3}),
}


class MultiSignalWeightNet(WeightNet):
    """Initially equal to `WeightNet`. `alpha` holds a linear layer with its bias, and a parallel hidden layer."""

    def __init__(self, settings: Settings, variant: WeightingVariant) -> None:
        self.settings, self._variant, self.embedding_size = settings, variant, 0
        linear = F.pad(torch.tensor([settings.gate_slope]), (0, SIGNAL_COUNT - 1))
        hidden_weights = torch.randn(HIDDEN_SIZE * (SIGNAL_COUNT + 1)) / SIGNAL_COUNT**0.5
        self.initial_parameters = torch.cat(
            [linear, torch.tensor([settings.gate_bias]), hidden_weights, torch.zeros(HIDDEN_SIZE)]
        )

    def __call__(
        self, alpha: Tensor, probabilities: Tensor, seen_score: Tensor, features: Tensor | None = None
    ) -> Tensor:
        linear, hidden_weights, output_weights = alpha.split(
            [SIGNAL_COUNT + 1, HIDDEN_SIZE * (SIGNAL_COUNT + 1), HIDDEN_SIZE]
        )
        if not self._variant.uses_all_signals:
            return (linear[0] * seen_score[:, 0] + linear[-1]).sigmoid()
        x = F.pad(seen_score, (0, 1), value=1.0)
        return (x @ linear + (x @ hidden_weights.view(-1, HIDDEN_SIZE)).tanh() @ output_weights).sigmoid()


class MultiSignalTrainer(Trainer):
    """A trainer whose `seen_score` table has one column per signal."""

    def reset(self, labeled: ImageDataset, uses_pool: bool) -> None:
        super().reset(labeled, uses_pool)
        self.pool_state.seen_score = self.pool_state.seen_score.new_zeros(len(self.pool), SIGNAL_COUNT)

    def compute_graph_tables(self) -> dict[str, Tensor]:
        scores = scoring.score_pool(self.build_classifier(), self.labeled, self.pool)
        return {"seen_score": _compute_signals(scores, self.labeled, self.pool), "graph_target": scores.graph_target}


@torch.no_grad()
def _compute_signals(scores: scoring.PoolScores, labeled: ImageDataset, pool: ImageDataset) -> Tensor:
    """Return the weighting network's inputs [pool, SIGNAL_COUNT].

    They are `seen_score` and, standardized: the similarity to the nearest labeled image, the largest class
    probability, and the similarity between two dropout views.
    """
    max_similarity = (scores.embedding @ scoring.compute_graph_embedding(scores.model, labeled).T).amax(1)
    first_view, second_view = (scores.model.embed_inputs(F.dropout(pool.read_batch(), 0.3))[0] for _ in range(2))
    extra_signals = torch.stack(
        [max_similarity, scores.probabilities.amax(1), F.cosine_similarity(first_view, second_view)], 1
    )
    return torch.cat(
        [scores.seen_score[:, None], (extra_signals - extra_signals.mean(0)) / extra_signals.std(0).clamp(min=1e-6)], 1
    )


def train_variant(variant: WeightingVariant, task: LookaheadTask, seed: int) -> Trainer:
    """Train a linear head on `task` without model selection. Eager steps are faster at this size."""
    options = {
        "source": TENSOR_SOURCE,
        "model": CUSTOM_MODULE,
        "seed": seed,
        "engine": "reference",
        "outer_val": variant.uses_extra_labels,
        "compile": "off",
        "guard": False,
    }
    split = replace(task.split, val=task.extra_labeled)
    settings = presets.resolve_settings(options | variant.options, split.labeled.shape)
    torch.manual_seed(seed)
    head = LinearHead(split.labeled.shape[0], len(split.classes), FROZEN_LR_SCALE)
    classifier = NeuralClassifier(settings, split.classes, split.labeled.shape, head)
    classifier.preprocess.fit(split.labeled)
    with patch.object(engine_selection, "WeightNet", lambda settings, *_: MultiSignalWeightNet(settings, variant)):
        trainer = MultiSignalTrainer(settings, classifier, split, FallbackLog())
    while trainer.step < settings.steps:
        trainer.train_step()
    return trainer
