from .losses.distillation import distillation_loss as distillation_loss
from .reports.page import report as report
from .run.training import train as train
from .sweeps.running import estimate_sweep as estimate_sweep
from .sweeps.running import sweep as sweep
from .train_options import LossConfig as LossConfig
from .train_options import TrainConfig as TrainConfig
