"""Loads the split that a run's settings name, for either solver."""

from ds3l_fast.core.distributed import SINGLE_PROCESS
from ds3l_fast.core.settings import BUILTIN_DATASETS, Settings
from ds3l_fast.core.timing import measure_phase
from ds3l_fast.data.benchmark import get_benchmark_options
from ds3l_fast.data.builtin import load_builtin_split
from ds3l_fast.data.split import Split
from ds3l_fast.data.subjects import check_subjects
from ds3l_fast.models.feature_extractor import FeatureExtractor


@measure_phase("data")
def load_split(settings: Settings, extractor: FeatureExtractor | None = None) -> Split:
    """Load the data that `settings` names.

    With an `extractor`, its ranks share the reading, and a frozen backbone caches features as the images are read.
    """
    if settings.source in BUILTIN_DATASETS:
        options = get_benchmark_options(settings)
        return load_builtin_split(settings.source, settings.ratio, settings.seed, settings.data_dir, options)
    # Imported here, because the built-in sets need no image decoders.
    from ds3l_fast.data.benchmark_directory import load_benchmark_split
    from ds3l_fast.data.image_folder import load_directory_split

    on_batch_read = extractor.cache_features if extractor and not settings.finetune else None
    load_images = load_benchmark_split if settings.seen_classes else load_directory_split
    split = load_images(settings, on_batch_read, extractor.distributed if extractor else SINGLE_PROCESS)
    check_subjects(settings.subject_pattern, split)
    return split
