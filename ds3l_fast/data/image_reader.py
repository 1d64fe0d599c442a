"""Reads a run's image files. Each is decoded at most once, and not at all if its summary and features are cached."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ds3l_fast.core.distributed import SINGLE_PROCESS, DistributedContext
from ds3l_fast.core.file_digests import get_stat_signature
from ds3l_fast.core.progress import track_progress
from ds3l_fast.data.image_warnings import is_unusual
from ds3l_fast.data.memmap_buffer import MemmapBuffer
from ds3l_fast.data.sketches import LUMA_SKETCH_SHAPE, SKETCH_SHAPE, compute_sketches
from ds3l_fast.data.split import ImageDataset
from ds3l_fast.data.summary_cache import SUMMARY_RECORD, get_summary_cache, get_summary_keys
from ds3l_fast.data.white_levels import compute_white_levels
from ds3l_fast.standalone.bit_depth import SampleStatistics, ValueRange, WhiteLevels, select_range
from ds3l_fast.standalone.decode import DEFAULT_OPTIONS, DecodedImage, DecodeOptions, ImageProperties, decode
from ds3l_fast.standalone.errors import InputError, UnreadableImageError
from ds3l_fast.standalone.files import compute_digest
from ds3l_fast.standalone.parallel import map_in_threads

MAX_BATCH_BYTES, MAX_BATCH_FILES = 2**25, 256  # of decoded images, per rank
PixelSink = Callable[[list[bytes], list[np.ndarray]], None]  # takes the digests and the pixels of a batch


class _FileContent(NamedTuple):
    summary: bytes  # a SUMMARY_RECORD
    pixels: np.ndarray | None = None


@dataclass(frozen=True)
class LazyImageDataset(ImageDataset):
    """A dataset that stores no pixels. `rows` index `files`, which are decoded on every read."""

    files: Sequence[Path] = ()
    white_levels: WhiteLevels = field(default_factory=dict)
    options: DecodeOptions = DEFAULT_OPTIONS

    def __getitem__(self, index: Tensor) -> "LazyImageDataset":
        return replace(self, **vars(super().__getitem__(index)))

    def read_batch(self, index: Tensor | slice = slice(None)) -> Tensor:
        indices = torch.arange(len(self))[index].tolist()
        return torch.from_numpy(np.stack(list(map_in_threads(self._decode_image, indices))))

    def _decode_image(self, index: int) -> np.ndarray:
        assert self.digests is not None
        file = self.files[int(self.rows[index])]
        try:
            pixels = decode(file, self.shape, self.white_levels, self.options).pixels
        except UnreadableImageError as error:
            raise InputError(f"{file} can no longer be read ({error}). Start the run again.") from error
        if compute_digest(pixels.data) != self.digests[index].tobytes():
            raise InputError(f"{file} changed during the run. Start the run again.")
        return pixels


class ImageReader:
    """Collects the digest, sketch and pixels of image files. A row is an index into `files`.

    Args:
        files: The image files.
        image_size: The height and width that they are resized to.
        sink: Receives the decoded pixels, which are then not stored.
        distributed: Each rank opens its shard of the files, and all ranks gather the results.
        options: Passed to `decode`.
    """

    def __init__(
        self,
        files: Sequence[Path],
        image_size: int,
        sink: PixelSink | None = None,
        distributed: DistributedContext = SINGLE_PROCESS,
        options: DecodeOptions = DEFAULT_OPTIONS,
    ) -> None:
        self.files, self.shape, self._sink, self._distributed = files, (3, image_size, image_size), sink, distributed
        self.errors: dict[int, str] = {}  # why each unreadable row cannot be read
        self.properties: dict[int, ImageProperties] = {}  # only of the rows for which `is_unusual` holds
        self.white_levels: WhiteLevels = {}
        self._options = options
        self.digests = np.zeros((len(files), 16), np.uint8)
        self.sketches = MemmapBuffer(np.float16, SKETCH_SHAPE)
        self.luma_sketches = MemmapBuffer(np.uint8, LUMA_SKETCH_SHAPE)
        self._pixels = MemmapBuffer(np.uint8, self.shape)
        self._summary_cache = get_summary_cache(image_size, options)

    def read_files(self, rows: Sequence[int]) -> None:
        files_per_rank = min(max(MAX_BATCH_BYTES // int(np.prod(self.shape)), 32), MAX_BATCH_FILES)
        batch_size = files_per_rank * self._distributed.world_size
        with track_progress("Reading", len(rows), "images") as report_progress:
            for start in range(0, len(rows), batch_size):
                report_progress(start)
                self._read_batch(rows[start : start + batch_size])

    def unify_white_levels(self, rows: Iterable[int], white_level: int = 0) -> None:
        """Compute the white levels from the images in `rows`, and reread every image whose range they change.

        A positive `white_level` replaces the computed levels.
        """
        statistics = {
            row: properties.statistics for row, properties in self.properties.items() if properties.statistics
        }
        levels = compute_white_levels((statistics[row] for row in rows if row in statistics), white_level)
        self.white_levels = levels
        self.read_files(
            [row for row, image in statistics.items() if select_range(image, levels) != select_range(image, {})]
        )

    def make_dataset(self, rows: Sequence[int], ids: np.ndarray, labels: Tensor | None) -> ImageDataset:
        """Return the images in `rows`, which must have been read, with their `ids` and `labels`."""
        index = torch.tensor(rows, dtype=torch.long)
        fields = self._pixels.to_tensor(), index, ids, labels, self.digests[index.numpy()]
        if not self._sink:
            return ImageDataset(*fields)
        return LazyImageDataset(*fields, self.files, self.white_levels, self._options)

    def _read_batch(self, rows: Sequence[int]) -> None:
        local_contents = self._read_shard(rows[self._distributed.rank :: self._distributed.world_size])
        for row, content in sorted(self._distributed.all_gather_dict(local_contents).items()):
            if isinstance(content, str):
                self.errors[row] = content
                continue
            record = np.frombuffer(content.summary, SUMMARY_RECORD)[0]
            self.digests[row] = record["digest"]
            self.sketches[row], self.luma_sketches[row] = record["sketch"], record["luma_sketch"]
            if is_unusual(properties := _unpack_properties(record)):
                self.properties[row] = properties
            if content.pixels is not None:
                self._pixels[row] = content.pixels

    def _read_shard(self, rows: Sequence[int]) -> dict[int, _FileContent | str]:
        """Return each row's content, or its error message."""
        signatures = {row: get_stat_signature(self.files[row]) for row in rows}
        keys: dict[int, bytes] = {}
        if self._sink:  # a run that stores pixels has to decode every file anyway
            summary_keys = get_summary_keys([self.files[row] for row in rows], self.white_levels)
            keys = {row: key for row, key in zip(rows, summary_keys, strict=True) if key}
        cached = zip(keys, self._summary_cache.get(list(keys.values())), strict=True)
        contents: dict[int, _FileContent | str] = {row: _FileContent(summary) for row, summary in cached if summary}
        uncached_rows, summaries, images = [row for row in rows if row not in contents], {}, []
        for row, decoded in zip(uncached_rows, map_in_threads(self._decode_file, uncached_rows), strict=True):
            if isinstance(decoded, str):
                contents[row] = decoded
            elif get_stat_signature(self.files[row]) != signatures[row]:
                contents[row] = "it changed while it was being read"
            else:
                summaries[row], pixels = decoded
                images.append(pixels)
                contents[row] = _FileContent(summaries[row], None if self._sink else pixels)
        if self._sink:
            self._sink([summary[:16] for summary in summaries.values()], images)
            self._summary_cache.put({keys[row]: summary for row, summary in summaries.items() if row in keys})
        return contents

    def _decode_file(self, row: int) -> tuple[bytes, np.ndarray] | str:
        """Return the file's summary and pixels, or its error message."""
        try:
            image = decode(self.files[row], self.shape, self.white_levels, self._options)
        except UnreadableImageError as error:
            return str(error)
        return _pack_summary(image), image.pixels


def _pack_summary(image: DecodedImage) -> bytes:
    size, statistics, unread_channel_count = image.properties
    encoding, extrema = statistics or ("", (0, 0))
    digest = np.frombuffer(compute_digest(image.pixels.data), np.uint8)
    fields = digest, size, encoding, extrema, unread_channel_count, *compute_sketches(image.pixels)
    return np.array(fields, SUMMARY_RECORD).tobytes()


def _unpack_properties(record: np.void) -> ImageProperties:
    encoding = record["encoding"].decode()
    statistics = SampleStatistics(encoding, ValueRange(*record["extrema"].tolist())) if encoding else None
    return ImageProperties(tuple(record["size"].tolist()), statistics, int(record["unread_channel_count"]))
