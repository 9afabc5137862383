"""Short training runs, and what they recorded."""

import torch

import tiny
from teachercache import sql
from teachercache.train import TrainConfig, train
from teachercache.train.run.trainer import Trainer


def run(cache, name="run", results="results", **options):
    usual = {"steps": 4, "batch_size": 4, "precision": "fp32", "device": "cpu", "seed": 1}
    usual |= {"tail": "sampled"} if str(cache).endswith("sampled") else {}  # which may then run for many epochs
    return train(TrainConfig(from_cache=cache, name=name, **usual | options), results)


def metric(run, name="loss"):
    query = "SELECT value FROM metrics WHERE run = ? AND name = ? ORDER BY step"
    return sql(query, parameters=[run, name])["value"].to_pylist()


def weights(folder):
    return torch.nn.utils.parameters_to_vector(tiny.load(folder).parameters()).detach()


def crash_at(monkeypatch, number):
    """Raise a ZeroDivisionError, once, as that step begins."""
    step = Trainer.step
    pending = {number}

    def stepping(trainer, current, *rest):
        if current in pending:
            pending.clear()
            raise ZeroDivisionError
        return step(trainer, current, *rest)

    monkeypatch.setattr(Trainer, "step", stepping)
