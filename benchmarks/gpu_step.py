"""Qwen3-0.6B's training step, on random weights: timed on a GPU, and without one priced for an H100 from a trace.

The price of a kernel is its FLOPs or its bytes at the rates below, whichever takes longer. Inside a compiled function,
neighbouring elementwise operations are one kernel, which reads and writes only the tensors that cross its edge.
"""

import time
from collections import Counter
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import Qwen3Config

from teachercache import Batch, PackedModel
from teachercache.batches.batch import TeacherShape, collate
from teachercache.batches.ragged import TokenSequence
from teachercache.losses.distillation import Counts
from teachercache.model import attention, head
from teachercache.model.loading import fresh_model
from teachercache.runtime.terminal import print_table
from teachercache.train import LossConfig, distillation_loss

SHAPE = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16}
SHAPE |= {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151_936, "tie_word_embeddings": True}
ROWS, LENGTH, PASSES = 8, 1024, 2  # in a pass, in a row, and in a step
PEAK = 989e12  # of an H100 SXM in bf16
MATMULS, FLASH, MEMORY, LAUNCH = 650e12, 300e12, 2.8e12, 4e-6  # what good kernels reach of it, and the least they take


def random_batch() -> Batch:
    random = np.random.default_rng(0)
    rows = [TokenSequence(i, i, 0, {"input_ids": random.integers(1000, size=LENGTH + 1)}) for i in range(ROWS)]
    ids = torch.randint(SHAPE["vocab_size"], (1, ROWS * LENGTH, 32))
    values = torch.full(ids.shape, -4.0)
    targets = {"top_ids": ids, "tail_ids": ids, "top_logprobs": values, "tail_logprobs": values}
    targets |= {"tail_logmass": values[..., 0], "tail_threshold": values[..., 0]}
    return replace(collate(rows), teacher=TeacherShape(SHAPE["vocab_size"], 28, (), 32), **targets)


def attention_flops() -> float:
    """Of one layer's forward pass."""
    return 4 * SHAPE["num_attention_heads"] * SHAPE["head_dim"] * ROWS * LENGTH * (LENGTH + 1) / 2


def timed(student: PackedModel, batch: Batch) -> dict[str, float]:
    student.cuda().compile_on_gpu(torch.bfloat16)
    optimizer = torch.optim.AdamW(student.parameters(), 0, fused=True)
    counts = Counts.of(batch)
    seconds = []
    for _ in range(8):
        started = time.perf_counter()
        student.hold_weights()
        for _ in range(PASSES):
            inputs = batch.to("cuda", non_blocking=True)
            with torch.autocast("cuda", torch.bfloat16):
                output = student(inputs)
            distillation_loss(output, inputs, LossConfig(), counts).loss.backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return {f"measured on {torch.cuda.get_device_name()}": float(np.median(seconds))}


class Trace(TorchDispatchMode):
    """Notes each kernel: its part of the step, its FLOPs, and the tensors that it reads and writes."""

    def __init__(self) -> None:
        super().__init__()
        self.part = ""
        self.kernels: list[tuple[str, float, list[Tensor], list[Tensor]]] = []

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        read, written = ([x for x in tree_leaves(each) if isinstance(x, Tensor)] for each in (args, result))
        name = function.__name__
        if not (function.is_view or "empty" in name or "view" in name):
            flops = 2 * read[-2].numel() * read[-1].shape[1] if "mm" in name else 0
            touches_few = name.startswith(("gather", "scatter", "index", "embedding."))
            self.kernels.append((self.part, flops, read[1:] if touches_few else read, [] if touches_few else written))
        return result


def priced(student: PackedModel, batch: Batch) -> dict[str, float]:
    """Seconds of a step, by its parts."""
    trace = Trace()

    class Flash(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *rows: Tensor) -> Tensor:
            ctx.save_for_backward(*rows)
            output = torch.empty_like(rows[0])
            trace.kernels.append(("attention", attention_flops(), list(rows), [output]))
            return output

        @staticmethod
        def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
            gradients = [torch.empty_like(x) for x in ctx.saved_tensors]
            trace.kernels.append(("attention", 2.5 * attention_flops(), [gradient], gradients))
            return tuple(gradients)

    counts = Counts.of(batch)
    batch = batch.to("meta")
    student.to("meta")
    student.model.tie_weights()  # which a move to that device parts
    autocast = torch.autocast  # which does not know the meta device
    with (
        mock.patch("torch.autocast", lambda _, *arguments, **options: autocast("cpu", *arguments, **options)),
        mock.patch("teachercache.losses.distillation.can_fuse", lambda *_: True),
        mock.patch.object(student, "_dtype", lambda _: torch.bfloat16),
        mock.patch.object(attention.Pass, "attend", lambda _, __, q, k, v, *___: Flash.apply(q, k, v)),
        mock.patch.object(head, "CHUNK_LOGITS", head.CHUNK_LOGITS * head.GPU_CHUNKS),
        trace,
    ):
        trace.part = "blocks"
        output = student(batch)
        hidden = output.hidden.detach().requires_grad_()
        trace.part = "the head and the loss"
        distillation_loss(replace(output, hidden=hidden), batch, LossConfig(), counts).loss.backward()
        trace.part = "blocks"
        output.hidden.backward(hidden.grad)

    groups: list[list[int]] = []
    fusable = [part == "blocks" and not flops for part, flops, _, _ in trace.kernels]
    for number in range(len(trace.kernels)):
        if number and fusable[number] and fusable[number - 1]:
            groups[-1].append(number)
        else:
            groups.append([number])

    def sizes(numbers: list[int], side: int) -> dict[int, int]:
        return {id(x.untyped_storage()): x.nbytes for n in numbers for x in trace.kernels[n][side]}

    last_read = {key: number for number in range(len(trace.kernels)) for key in sizes([number], 2)}
    seconds: Counter[str] = Counter()
    for group in groups:
        part, flops, _, _ = trace.kernels[group[0]]
        read, written = sizes(group, 2), sizes(group, 3)
        if len(group) > 1:
            read = {key: size for key, size in read.items() if key not in written}
            written = {key: size for key, size in written.items() if last_read.get(key, np.inf) > group[-1]}
        traffic = sum(read.values()) + sum(written.values())
        name = f"blocks: {'matmuls' if flops else 'all else'}" if part == "blocks" else part
        seconds[name] += PASSES * max(flops / (FLASH if part == "attention" else MATMULS), traffic / MEMORY, LAUNCH)
    # Adding up the passes' gradients, clipping and AdamW read and write so many bytes of each weight.
    seconds["the optimiser"] = student.model.num_parameters() * (12 * (PASSES - 1) + 12 + 28) / MEMORY
    return {f"priced: {name}": value for name, value in seconds.items()}


def main() -> None:
    student = PackedModel(fresh_model(Qwen3Config(**SHAPE))).train()
    useful = PASSES * (6 * student.model.num_parameters() * ROWS * LENGTH + 3 * student.layers * attention_flops())
    seconds = (timed if torch.cuda.is_available() else priced)(student, random_batch())
    print_table([f"a step of {PASSES * ROWS * LENGTH:,} tokens", "ms"], [(x, 1e3 * s) for x, s in seconds.items()])
    total = sum(seconds.values())
    print(f"{1e3 * total:.0f} ms, which is {useful / total / PEAK:.0%} of an H100's peak.")


if __name__ == "__main__":
    main()
