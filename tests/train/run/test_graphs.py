"""The GPU's way through a step, on the CPU: padded batches, replayed kernels, and metrics that are read late."""

import json
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import tiny
from teachercache import CacheConfig, TeacherCacheError, build_cache, sql
from teachercache.train import TrainConfig, train
from teachercache.train.run import graphs, loop, training
from teachercache.train.run.trainer import Trainer


class Tape(TorchDispatchMode):
    """Stands in for a CUDA graph. It replays the recorded kernels on the recorded tensors, and runs no Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, kernel, _, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(kernel.tags)
        if kernel is torch.ops.aten.index.Tensor:  # only a mask makes its shape depend on the data
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        assert not waits, f"{kernel} would make the host wait"
        assert kernel is not torch.ops.aten.lift_fresh.default, f"{kernel} would make the host wait"
        self.calls.append((kernel, (args, kwargs or {}), result := kernel(*args, **kwargs or {})))
        return result

    @torch.no_grad()
    def replay(self, output):
        now = {}
        for kernel, inputs, then in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: now.get(id(tensor), tensor), inputs)
            now.update(zip(map(id, tree_leaves(then)), tree_leaves(kernel(*args, **kwargs)), strict=True))
        return now[id(output)]


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Gives the number of replays of each tape."""
    replays = []
    make = Trainer.__init__

    def init(trainer, *arguments):
        make(trainer, *arguments)

        def record(work):
            result = work()
            gradients = [(p.grad, p.grad.clone()) for p in trainer.parameters.values()]
            with Tape() as tape:
                output = work()
            for gradient, before in gradients:  # a real capture computes nothing
                gradient.copy_(before)
            number = len(replays)
            replays.append(0)

            def replay():
                replays[number] += 1
                return tape.replay(output)

            return result, replay

        trainer.use_graphs(record)

    def start():
        monkeypatch.setattr(Trainer, "__init__", init)
        monkeypatch.setattr("teachercache.train.run.trainer.add_tied_rows_in_place", lambda _: None)
        monkeypatch.setattr(graphs, "TOKEN_STEP", 64)
        monkeypatch.setattr(graphs, "MIN_CELLS", 2**11)
        monkeypatch.setitem(loop.LAG, "cpu", 1)
        return replays

    return start


def metrics(run):
    return sql("SELECT step, name, value FROM metrics WHERE run = ? ORDER BY ALL", parameters=[run]).to_pydict()


@pytest.mark.parametrize(
    ("form", "kind", "options"),
    [
        ("sampled", "gpt2", {"kd": "both", "kl_average": "sentences", "head_map": "0:1,2:3"}),
        ("sampled", "gpt2", {"kd": "none", "micro_batch_tokens": 100, "max_grad_norm": 1}),
        ("exact", "gemma2", {"kd": "both", "temperature": 2, "attention_scale": "mean"}),
        ("bucket", "llama", {}),
        ("exact", "gpt2", {"divergence": "reverse", "optimizer": "muon", "schedule": "wsd"}),
        ("prompts", "phi", {"kd": "both"}),
        ("live", "gpt2", {"kd": "both"}),
        ("exact", "gpt2", {"kd": "attention", "head_map": "similar", "alpha_hidden": 1}),
    ],
)
def test_replayed_steps_equal_plain_ones(caches, corpus, teacher, held_out, as_on_a_gpu, form, kind, options):
    if form == "prompts":
        rows = [json.dumps({"prompt": line[:12], "completion": line[12:]}) for line in tiny.LINES[:40]]
        build_cache(tiny.write_lines(Path("a.jsonl"), rows), "prompts", CacheConfig(teacher=teacher, attention=True))
    options |= {"corpus": corpus, "teacher": teacher} if form == "live" else {"from_cache": caches.get(form, form)}
    options |= {
        "student": tiny.save("student", kind),
        "pretrained": False,
        "steps": 9,
        "batch_size": 8,
        "dropout": 0,
        "seed": 1,
        "lr": 1e-3,
    }
    options |= {"precision": "fp32", "device": "cpu", "validation": held_out, "validate_every": 4}
    train(TrainConfig(name="plain", **options))
    replays = as_on_a_gpu()
    train(TrainConfig(name="replayed", **options))
    ours = metrics("replayed")
    expected = metrics("plain")
    assert (ours["step"], ours["name"]) == (expected["step"], expected["name"])
    assert ours["value"] == pytest.approx(expected["value"], rel=1e-3)
    assert sum(replays) >= 4


def test_a_pass_that_cannot_be_recorded_runs_plainly(caches, monkeypatch):
    options = {
        "from_cache": caches["sampled"],
        "steps": 3,
        "dropout": 0,
        "seed": 1,
        "precision": "fp32",
        "device": "cpu",
    }
    train(TrainConfig(name="plain", **options))
    tries = []
    monkeypatch.setattr(
        training,
        "check_attention_mapping",
        lambda trainer, *_: trainer.use_graphs(lambda work: (work(), tries.append(1))),
    )
    train(TrainConfig(name="refused", **options))
    assert metrics("refused")["value"] == pytest.approx(metrics("plain")["value"], rel=1e-4)
    assert tries == [1]


def test_metrics_that_are_read_late_still_stop_a_diverged_run_before_its_checkpoint(caches, as_on_a_gpu):
    as_on_a_gpu()
    with pytest.raises(TeacherCacheError, match="NaN or infinite at step 2"):
        train(TrainConfig(from_cache=caches["bucket"], name="run", lr=1e30, steps=9, checkpoint_every=2, device="cpu"))
    assert max(metrics("run")["step"]) == 1
    assert not Path("results/runs/run/checkpoints").exists()
