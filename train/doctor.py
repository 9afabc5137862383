"""What a bug report needs: the versions, whether each fast path matches the plain one, and a short timing."""

import platform
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import distributions
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import LlamaConfig

from teachercache.batches.batch import Batch, collate
from teachercache.batches.ragged import TokenSequence
from teachercache.cache.sampling import SAMPLER, check_sampler
from teachercache.losses.distillation import Counts, distillation_loss
from teachercache.losses.fused import FUSED_LOSS, check_fused_loss
from teachercache.model.attention import VARLEN, check_varlen, offers_varlen
from teachercache.model.cpu.block_attention import BLOCK_ATTENTION, check_block_attention
from teachercache.model.cpu.matmul import linear
from teachercache.model.flat import COMPILED_BLOCKS, FLAT_BLOCKS
from teachercache.model.loading import fresh_model
from teachercache.model.packed import PackedModel
from teachercache.runtime.devices import DTYPES, autocast, choose_device, describe_hardware, has_fast_bf16
from teachercache.runtime.fast_paths import fault_of
from teachercache.train.run.graphs import GRAPHS, Graphs, cuda_recorder
from teachercache.train.train_options import LossConfig

PACKAGES = ("teachercache", "torch", "transformers", "accelerate", "peft", "bitsandbytes", "datasets", "zarr", "numpy")
SECONDS = 1.0  # for each timing
_SHAPE: dict[str, Any] = {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}


def examine(device_name: str = "auto") -> dict[str, dict[str, Any]]:
    """The findings, by section. They need no network, and hold no path or name of the user's."""
    device = choose_device(device_name)
    precision = "bf16" if has_fast_bf16(device) else "fp32"
    dtype = DTYPES[precision]
    student = PackedModel(fresh_model(LlamaConfig(num_hidden_layers=2, **_SHAPE)).to(device))
    learn = partial(_forward_backward, student, device, precision)
    batch = _random_batch([90, 1, 30])

    def check_graphs() -> bool:
        return Graphs(learn, device, cuda_recorder(torch.cuda.Stream(device)), maps=False).matches(
            student, batch, Counts.of(batch)
        )

    checks: dict[str, Callable[[], bool] | None] = {
        FLAT_BLOCKS: lambda: student.flat is not None,
        SAMPLER: partial(check_sampler, device),
        FUSED_LOSS: partial(check_fused_loss, device, dtype),
        BLOCK_ATTENTION: check_block_attention if device.type == "cpu" else None,
        VARLEN: partial(check_varlen, device, dtype, 64) if offers_varlen(device, dtype, 64) else None,
        COMPILED_BLOCKS: partial(student.flat.compile, dtype) if student.flat and device.type == "cuda" else None,
        GRAPHS: check_graphs if device.type == "cuda" else None,
    }
    verdicts = {name: _verdict(device, check) for name, check in checks.items()}
    side = 1024 if device.type == "cpu" else 8192
    rows = _random_batch([128] * 4)
    square = torch.ones(side, side, dtype=dtype, device=device)
    matmuls = _rate(lambda: linear(square, square)[0, 0])
    passes = _rate(lambda: learn(rows, Counts.of(rows)))
    installed = {package.name: package.version for package in distributions()}
    return {
        "versions": {"python": platform.python_version(), "cuda": torch.version.cuda}
        | {name: installed.get(name) for name in PACKAGES},
        "hardware": describe_hardware(device) | {"precision": precision},
        "fast_paths": verdicts,
        "timing": {
            "matmul_gflops": round(2 * side**3 * matmuls / 1e9, 1),
            "training_tokens_per_second": round(rows.labels.numel() * passes),
        },
    }


def _verdict(device: torch.device, check: Callable[[], bool] | None) -> str:
    if check is None:
        return "not offered on this device"
    return f"off: {fault}" if (fault := fault_of(device, check)) else "ok"


def _random_batch(lengths: list[int]) -> Batch:
    rows = (np.random.default_rng(n).integers(_SHAPE["vocab_size"], size=n + 1) for n in lengths)
    return collate([TokenSequence(i, i, 0, {"input_ids": ids}) for i, ids in enumerate(rows)])


def _forward_backward(
    student: PackedModel, device: torch.device, precision: str, batch: Batch, counts: Counts
) -> Tensor:
    batch = batch.to(device)
    with autocast(device, precision):
        output = student(batch)
    loss = distillation_loss(output, batch, LossConfig(kd="none"), counts).loss
    loss.backward()
    return loss.detach()


def _rate(work: Callable[[], Tensor]) -> float:
    """Calls a second, after one to warm up. Reading the result waits for the device."""
    work().item()
    started = time.perf_counter()
    calls = 0
    while not calls or time.perf_counter() - started < SECONDS:
        work().item()
        calls += 1
    return calls / (time.perf_counter() - started)
