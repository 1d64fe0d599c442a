"""Near-duplicates, and bursts (frames of one subject), found in about linear time.

Both are relative to the local density: two images are linked if their squared distance is a small fraction of the
distance from each to its k-th neighbor. Frames of a fixed camera are all close, so none duplicates another.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ds3l_fast.data.sampling import space_indices_evenly

# For each neighbor rank k, the fraction of the squared distance to that neighbor below which two images are linked.
DUPLICATE_RATIOS = {4: 0.13}
BURST_RATIOS = {4: 0.4, 8: 0.55, 32: 0.3, 128: 0.1}
MAX_EXACT_RANK = 8  # a higher rank is estimated by this one in a subsample
# Squared distances between sketches. Two random images are at 2.
ROUNDING_DISTANCE, MAX_BURST_DISTANCE = 1e-4, 0.6
SKETCH_WIDTH = 192
SAMPLE_SIZE, CELL_SIZE, CHUNK_SIZE = 2048, 1024, 512


def find_duplicates_and_bursts(features: Tensor, num_classes: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Group the rows of `features` [rows, layers, width].

    A large dataset is partitioned into cells twice, and images are compared within a cell. Exact copies are always
    found. Any other pair is missed only if both partitions separate it.

    Args:
        features: [rows, layers, width].
        num_classes: Limits a burst to half the mean class size, so that a tight class is not taken for one.
        generator: For the random projection and the cells.

    Returns:
        `duplicate_of` [rows]: the earlier row that an image duplicates, which is no duplicate itself, or -1.
        `burst` [rows]: the first row of the image's burst, which is the image itself if it has no other frame.
    """
    points, rows = _compute_sketches(features, generator), torch.arange(len(features))
    original, burst = rows.clone(), rows.clone()
    cell_count = len(points) // CELL_SIZE if len(points) > 4 * CELL_SIZE else 1
    for _ in range(min(cell_count, 2)):
        centers = F.normalize(points[torch.randperm(len(points), generator=generator)[:cell_count]])
        cell = (points @ centers.T).argmax(1)
        for members in cell.argsort(stable=True).split(cell.bincount().tolist()):
            if len(members) > 1:
                _group_cell(points, members, len(points) / num_classes / 2, original, burst)
    return torch.where(original == rows, -1, original), burst


def compute_squared_distances(rows: Tensor, others: Tensor) -> Tensor:
    """Return [rows, others]."""
    return torch.addmm(others.square().sum(1), rows, others.T, alpha=-2).add_(rows.square().sum(1, keepdim=True))


def _compute_sketches(features: Tensor, generator: torch.Generator) -> Tensor:
    """Return a random projection of the standardized `features`, with a mean squared norm of 1."""
    sample = features[space_indices_evenly(len(features), SAMPLE_SIZE)].float().flatten(1)
    mean = sample.mean(0)
    deviation = (sample - mean).square_().mean(0).sqrt()
    directions = torch.randn(len(mean), SKETCH_WIDTH, generator=generator)
    directions /= (deviation + 0.1 * deviation.mean() + 1e-12)[:, None]
    points = torch.cat([(rows.float().flatten(1) - mean) @ directions for rows in features.split(CHUNK_SIZE)])
    return points / (points.square().sum(1).mean().sqrt() + 1e-12)


def _group_cell(points: Tensor, members: Tensor, max_rank: float, original: Tensor, burst: Tensor) -> None:
    """Update `original` and `burst` [rows] in place with the links among the ascending rows `members`."""
    distances = _measure_neighbor_distances(points[members], max_rank)
    if (distances[1] < ROUNDING_DISTANCE).any():  # exact copies would be counted as neighbors
        _merge_groups(original, points, members, torch.full((len(members),), ROUNDING_DISTANCE), distances[1])
        members = members[original[members] == members]
        distances = _measure_neighbor_distances(points[members], max_rank)
    for leader, ratios in (original, DUPLICATE_RATIOS), (burst, BURST_RATIOS):
        radii = [ratio * distances[rank] for rank, ratio in ratios.items() if rank in distances]
        radius = torch.stack([torch.zeros(len(members)), *radii]).amax(0).clamp(max=MAX_BURST_DISTANCE)
        burst.copy_(burst[original])
        _merge_groups(leader, points, members, radius, distances[1])
    burst.copy_(burst[original])


def _measure_neighbor_distances(points: Tensor, max_rank: float) -> dict[int, Tensor]:
    """Return the [points] squared distances to the k-th neighbor, for k = 1 and each usable rank of BURST_RATIOS."""
    ranks = [1, *(rank for rank in BURST_RATIOS if rank < min(max_rank, len(points) / 2))]
    columns: dict[int, list[Tensor]] = {rank: [] for rank in ranks}
    for start in range(0, len(points), CHUNK_SIZE):
        distance = compute_squared_distances(points[start : start + CHUNK_SIZE], points)
        distance.diagonal(start).fill_(torch.inf)
        smallest = distance.topk(min(MAX_EXACT_RANK, len(points)), largest=False).values
        for rank in ranks:
            if rank <= MAX_EXACT_RANK:
                columns[rank].append(smallest[:, rank - 1])
            else:
                subsample = distance[:, :: rank // MAX_EXACT_RANK]
                columns[rank].append(subsample.topk(MAX_EXACT_RANK, largest=False).values[:, -1])
    return {rank: torch.cat(chunks) for rank, chunks in columns.items()}


def _merge_groups(leader: Tensor, points: Tensor, members: Tensor, radius: Tensor, nearest_distance: Tensor) -> None:
    """Join each of `members` to the nearest earlier leader within the `radius` of both, in place in `leader` [rows].

    Only a leader attracts other images, so a slow pan does not chain into one group.
    """
    is_candidate = (nearest_distance < radius) & (leader[members] == members)
    members, radius = members[is_candidate], radius[is_candidate]
    is_leader = torch.ones(len(members), dtype=torch.bool).numpy()
    for start in range(0, len(members), CHUNK_SIZE):
        stop = start + CHUNK_SIZE
        distance = compute_squared_distances(points[members[start:stop]], points[members[:stop]])
        is_linked = (distance < torch.minimum(radius[start:stop, None], radius[:stop])).tril(start - 1).numpy()
        for index in is_linked.any(1).nonzero()[0]:
            linked = (is_linked[index] & is_leader[:stop]).nonzero()[0]
            if len(linked):
                leader[members[start + index]] = members[linked[distance.numpy()[index, linked].argmin()]]
                is_leader[start + index] = False
    while not torch.equal(leader[leader], leader):
        leader.copy_(leader[leader])
