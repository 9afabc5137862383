"""Training a student from a cache or a live teacher, and the losses for a loop of your own."""

from typing import TYPE_CHECKING

from teachercache.lazy import exporter

if TYPE_CHECKING:
    from teachercache.train.config import LossConfig as LossConfig
    from teachercache.train.config import TrainConfig as TrainConfig
    from teachercache.train.losses import distillation_loss as distillation_loss
    from teachercache.train.reports.page import report as report
    from teachercache.train.sweeps.running import estimate_sweep as estimate_sweep
    from teachercache.train.sweeps.running import sweep as sweep
    from teachercache.train.training import train as train

_HOMES = {
    "LossConfig": "config",
    "TrainConfig": "config",
    "distillation_loss": "losses",
    "train": "training",
    "estimate_sweep": "sweeps.running",
    "report": "reports.page",
    "sweep": "sweeps.running",
}
__all__ = list(_HOMES)
__getattr__ = exporter(__name__, _HOMES)
