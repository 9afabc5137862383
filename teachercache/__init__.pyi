from .batches.batch import Batch as Batch
from .cache.build import build_cache as build_cache
from .cache.build import repair_cache as repair_cache
from .cache.build_options import CacheConfig as CacheConfig
from .cache.build_options import RepairConfig as RepairConfig
from .cache.reader import Record as Record
from .cache.reader import TeacherCache as TeacherCache
from .cache.sizing import estimate_cache as estimate_cache
from .errors import TeacherCacheError as TeacherCacheError
from .model.packed import PackedModel as PackedModel
from .results.views import sql as sql

__version__: str
