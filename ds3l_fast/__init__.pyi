from .api.audit import AuditResult as AuditResult
from .api.audit import audit as audit
from .api.eval_ood import eval_ood as eval_ood
from .api.export import export as export
from .api.predict import predict as predict
from .api.sort import sort as sort
from .api.suggest import suggest as suggest
from .api.sweep import sweep as sweep
from .api.train import train as train
from .core.cache import CacheInfo as CacheInfo
from .core.cache import cache_info as cache_info
from .core.cache import clear_cache as clear_cache
from .core.options import TrainOptions as TrainOptions
from .core.settings import Settings as Settings
from .data.split import Split as Split
from .labels.suggestion_sheet import Suggestion as Suggestion
from .reports.table import MeanStd as MeanStd
from .reports.table import Table as Table
from .review_app.server import review as review
from .runs.run import Run as Run
from .solvers.closed_form.estimator import OpenSetEstimator as OpenSetEstimator
from .standalone.errors import Ds3lError as Ds3lError
from .standalone.errors import InputError as InputError
from .standalone.file_sorter import SortResult as SortResult
from .standalone.predictions import Prediction as Prediction

__version__: str
