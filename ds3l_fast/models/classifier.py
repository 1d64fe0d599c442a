"""The open-set classifier that a run saves: preprocessing, network and OOD rejection in one module.

The submodule names `frozen`, `net`, `preprocess` and `neighbour_graph` are keys in model.safetensors.
"""

import copy
import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from ds3l_fast.core.settings import CUSTOM_MODULE, Settings
from ds3l_fast.core.tensor_io import select_by_prefix
from ds3l_fast.core.torch_compat import BatchNorm
from ds3l_fast.data.preprocess import Preprocessor
from ds3l_fast.models.architectures import build_architecture, is_builtin_architecture
from ds3l_fast.models.frozen_backbone import FrozenBackbone, make_autocast_context
from ds3l_fast.models.timm_backbone import LinearHead, TimmBackbone
from ds3l_fast.ood.graph_score import GraphOptions, GraphScores, PropagationGraph, score_features
from ds3l_fast.standalone.bit_depth import WhiteLevels
from ds3l_fast.standalone.errors import InputError

FROZEN_LR_SCALE, FINETUNE_LR_SCALE = 10.0, 300.0
NUM_ROTATIONS = 4  # extra outputs for the rotation-prediction loss
# P(seen class) = sigmoid(slope * seen_score + offset). Fitted by maximum likelihood on benchmark pools and not per
# run, because a network has no labels that it was not trained on.
SEEN_CALIBRATION = (3.0, 1.0)
# `embedding_layer` selects the linear layer whose input is the embedding: the last one that is executed, or else
# ("last declared") the last one in `modules()`. A saved graph is valid for only one of them.
LAST_EXECUTED = "last run"


def get_inference_batch_size(shape: Sequence[int], settings: Settings, device: torch.device) -> int:
    """Return a batch size for inputs of `shape` that fits a CPU's cache, or saturates a GPU."""
    batch_size = max(32, min(2**19 // math.prod(shape), 256))
    if device.type != "cuda":
        return batch_size
    return batch_size * (8 if is_builtin_architecture(settings.model) else 2)  # a timm backbone upsamples its input


class OpenSetOutput(NamedTuple):
    """The outputs of a classifier for N images and C classes.

    Attributes:
        probabilities: [N, C] class probabilities, given that the image is of a seen class.
        seen_score: [N] scores. An image with a negative score is rejected as out-of-distribution.
        confidence: [N] probabilities that the outcome (the class, or the rejection) is correct.
    """

    probabilities: Tensor
    seen_score: Tensor
    confidence: Tensor


class BufferDict(nn.Module):
    """Registers `tensors` as buffers, so that they are moved, saved and exported with the parent module."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def to_dict(self) -> dict[str, Tensor]:
        return dict(self.named_buffers(remove_duplicate=False))


class OpenSetClassifier(nn.Module):
    """A trained model, as `Run.load` returns it. It takes uint8 images, or float images with values in [0, 1].

    Attributes:
        settings: The settings of the run.
        classes: The class names, in the order of the columns of `probabilities`.
        shape: The shape of one input, such as (channels, height, width).
        frozen: The frozen backbone, or None.
        white_levels: The values that high-bit-depth images were scaled by, for each file format and depth.
        decode_options: The fields of the `DecodeOptions` with which its image files are read.
    """

    def __init__(
        self, settings: Settings, classes: Sequence[str], shape: Sequence[int], frozen: FrozenBackbone | None
    ) -> None:
        super().__init__()
        self.settings, self.classes, self.shape, self.frozen = settings, list(classes), tuple(shape), frozen
        self.white_levels: WhiteLevels = {}
        self.decode_options: dict[str, Any] = {}

    @property
    def device(self) -> torch.device:
        """The device for inputs. A frozen backbone may be on another one."""
        raise NotImplementedError

    @property
    def batch_size(self) -> int:
        """A suitable batch size for inference on `device`."""
        return get_inference_batch_size(self.shape, self.settings, self.device)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Classify `images`.

        Args:
            images: A tensor of shape [N, *self.shape].

        Returns:
            `probabilities` [N, C], `seen_score` [N], and `unseen` [N], which is true where `seen_score` is negative.
        """
        probabilities, seen_score, _ = self.predict(images)
        return probabilities, seen_score, seen_score < 0

    def predict(self, images: Tensor) -> OpenSetOutput:
        """Classify `images`, with a confidence for each.

        Args:
            images: A tensor of shape [N, *self.shape].

        Returns:
            `probabilities` [N, C], `seen_score` [N] and `confidence` [N].

        Raises:
            InputError: `images` is not a tensor of that shape.
        """
        if not isinstance(images, Tensor) or tuple(images.shape[1:]) != self.shape:
            actual = list(images.shape) if isinstance(images, Tensor) else type(images).__name__
            raise InputError(f"images must be a tensor of shape {['N', *self.shape]}, got {actual}.")
        return self.classify_inputs(images if self.frozen is None else self.frozen(images))

    def classify_inputs(self, inputs: Tensor) -> OpenSetOutput:
        """Like `predict`, but `inputs` are the features of the frozen backbone if the model has one."""
        return OpenSetOutput(*self.compute_outputs(inputs)[:3])

    def compute_outputs(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the outputs of `classify_inputs` for `inputs`, followed by their unit-length embedding."""
        raise NotImplementedError

    def get_metadata(self) -> dict[str, Any]:
        """Return the JSON metadata that is saved with the state dict."""
        return {"classes": self.classes, "shape": self.shape, "white_levels": self.white_levels}

    def move_to_device(self, device: torch.device) -> Self:
        """Move all submodules to `device` except a frozen backbone, which has `move_with_parity_check`."""
        for child in self.children():
            if child is not self.frozen:
                child.to(device)
        return self


class NeuralClassifier(OpenSetClassifier):
    """The iterative solver's model: a network, and a kNN graph of its embeddings that gives `seen_score`.

    Args:
        settings: Select the architecture.
        classes: The class names.
        shape: The shape of one input.
        module: The network to copy if `settings.model` is CUSTOM_MODULE.
        frozen: A loaded backbone to share if `settings.finetune` is false. By default one is built.
    """

    def __init__(
        self,
        settings: Settings,
        classes: Sequence[str],
        shape: Sequence[int],
        module: nn.Module | None = None,
        frozen: FrozenBackbone | None = None,
    ) -> None:
        super().__init__(settings, classes, shape, None if settings.finetune else frozen or FrozenBackbone(settings))
        self.embedding_layer = LAST_EXECUTED
        self.net: nn.Module
        num_outputs = len(classes) + (NUM_ROTATIONS if settings.rotation else 0)
        if settings.model == CUSTOM_MODULE:
            if module is None:
                raise InputError(
                    "This run trained a custom nn.Module. In Python, pass a module of the same architecture as model=."
                )
            self.net = copy.deepcopy(module)
            _pin_frozen_batch_norms(self.net)
        elif is_builtin_architecture(settings.model):
            self.net = build_architecture(settings.model, shape, num_outputs)
        elif self.frozen is None:
            backbone = TimmBackbone(settings.model, settings.init, settings.image_size)
            self.net = nn.Sequential(backbone, LinearHead(backbone.num_features, num_outputs, FINETUNE_LR_SCALE))
        else:
            self.net = LinearHead(self.frozen.num_features, num_outputs, FROZEN_LR_SCALE)
            shape = (self.frozen.num_features,)
        self.preprocess = Preprocessor(shape, settings.zca)
        self.neighbour_graph = BufferDict({})
        self.to(torch.float64 if settings.precision == "float64" else torch.float32)

    @classmethod
    def build_empty(
        cls, settings: Settings, metadata: dict[str, Any], tensors: dict[str, Tensor], module: nn.Module | None
    ) -> Self:
        """Build a model that can load the saved state dict `tensors`. `metadata` is from `get_metadata`."""
        model = cls(settings, metadata["classes"], metadata["shape"], module)
        model.embedding_layer = metadata["embedding_layer"]
        model.neighbour_graph = BufferDict(select_by_prefix("neighbour_graph.", tensors))
        return model

    @property
    def device(self) -> torch.device:
        return self.preprocess.mean.device

    @property
    def dtype(self) -> torch.dtype:
        return self.preprocess.mean.dtype

    @property
    def graph(self) -> PropagationGraph:
        return PropagationGraph.from_tensors(self.neighbour_graph.to_dict())

    @property
    def graph_options(self) -> GraphOptions:
        return GraphOptions.from_settings(self.settings)

    def get_metadata(self) -> dict[str, Any]:
        return super().get_metadata() | {"embedding_layer": self.embedding_layer}

    def copy(self) -> Self:
        """Return a deep copy that shares the frozen backbone."""
        return copy.deepcopy(self, {id(self.frozen): self.frozen})

    def copy_with_graph(self, graph: PropagationGraph) -> Self:
        """Return a copy that computes `seen_score` from `graph`."""
        model = self.copy()
        calibration = graph.class_scores.new_tensor(SEEN_CALIBRATION)
        model.neighbour_graph = BufferDict(graph.to_tensors() | {"seen_calibration": calibration})
        return model

    def compute_outputs(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        probabilities, embedding = self.embed_inputs(inputs)
        scores = self.score_embeddings(embedding)
        confidence = self.estimate_confidence(probabilities, scores.seen_score)
        return probabilities, scores.seen_score, confidence, scores.embedding

    def estimate_confidence(self, probabilities: Tensor, seen_score: Tensor) -> Tensor:
        """Return the [N] probability that each outcome is correct, from `probabilities` [N, C] and `seen_score` [N]."""
        calibration = self.neighbour_graph.to_dict()["seen_calibration"]
        seen_probability = torch.sigmoid(calibration[0] * seen_score + calibration[1])
        return torch.where(seen_score < 0, 1 - seen_probability, seen_probability * probabilities.amax(1))

    def embed_inputs(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the class probabilities [N, C] of `inputs`, and their embedding [N, D] for the kNN graph."""
        x = self.preprocess.scale_pixels(inputs)
        if not self.settings.mirrored:
            return self._run_network(x)
        outputs = self._run_network(torch.cat([x, x.flip(3)]))
        probabilities, embedding = (output.unflatten(0, (2, -1)).mean(0) for output in outputs)
        return probabilities, embedding

    def score_embeddings(self, embedding: Tensor) -> GraphScores:
        """Score `embedding` [N, D], from `embed_inputs`, against the kNN graph."""
        return score_features(self.graph, embedding, self.graph_options)

    def _run_network(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.preprocess(x)
        if x.ndim == 4 and self.settings.model != CUSTOM_MODULE:
            x = x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)  # channels last
        with make_autocast_context(self.settings.precision, self.device) if self.frozen is None else nullcontext():
            logits, embedding = _compute_logits_and_embedding(self.net, x, self.embedding_layer)
        return logits[:, : len(self.classes)].to(self.dtype).softmax(1), embedding.to(self.dtype)


def _pin_frozen_batch_norms(net: nn.Module) -> None:
    """Keep a BatchNorm layer in eval mode if its parameters are frozen, or if it is in eval mode and `net` is not."""
    for norm in (layer for layer in net.modules() if isinstance(layer, BatchNorm) and layer.track_running_stats):
        requires_grad = [parameter.requires_grad for parameter in norm.parameters()]
        if (requires_grad and not any(requires_grad)) or (net.training and not norm.training):
            norm.eval().train = partial(_ignore_train_mode, norm)  # type: ignore[method-assign, assignment]


def _ignore_train_mode(norm: nn.Module, mode: bool = True) -> nn.Module:
    return norm


def _compute_logits_and_embedding(net: nn.Module, x: Tensor, embedding_layer: str) -> tuple[Tensor, Tensor]:
    """Call `net.logits_and_embedding` if it exists. Otherwise the embedding is the input of the last linear layer."""
    if callable(method := getattr(net, "logits_and_embedding", None)):
        return method(x)
    last_input: list[Tensor] = []

    def record_input(_: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        last_input[:] = [*args, *kwargs.values()][:1]

    linear_layers = [layer for layer in net.modules() if isinstance(layer, nn.Linear)]
    hooked_layers = linear_layers if embedding_layer == LAST_EXECUTED else linear_layers[-1:]
    hooks = [layer.register_forward_pre_hook(record_input, with_kwargs=True) for layer in hooked_layers]
    try:
        logits = net(x)
    finally:
        for hook in hooks:
            hook.remove()
    return logits, (last_input[0] if last_input else logits).flatten(1)
