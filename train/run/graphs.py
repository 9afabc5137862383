"""The forward and backward pass of a small micro-batch as a CUDA graph.

A pass over 400 tokens is a thousand short kernels, which take longer to launch than to run. A graph launches them all
at once, but only on the shapes and addresses that it recorded. So a micro-batch is padded to one of a few shapes and
copied into that shape's tensors, and its gradients are added to tensors that are never freed.
"""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn

from teachercache.batches.batch import Batch
from teachercache.batches.ragged import triangle
from teachercache.errors import gist
from teachercache.losses.distillation import Counts
from teachercache.runtime.devices import pinned
from teachercache.runtime.fast_paths import agree, passes
from teachercache.runtime.terminal import say

GRAPHS = "CUDA graphs"
SAMPLES = 1024  # of each parameter's gradient, in a check
TOKEN_STEP = 128
MAX_TOKENS = 2048  # beyond it the kernels are long enough to hide their launches, and a masked row costs too much
MIN_CELLS = 2**13

Work = Callable[[], Tensor]
# Does the work once. Gives its result and a way to replay it, or None for work that cannot be replayed.
Recorder = Callable[[Work], tuple[Tensor, Work | None]]


class Graphs:
    def __init__(self, run: Callable[[Batch, Counts], Tensor], device: torch.device, record: Recorder, maps: bool):
        self._run = run
        self._device = device
        self._record = record
        self._maps = maps
        self._counts = torch.ones(len(Counts._fields), device=device)
        self._recorded: dict[tuple[int, int], tuple[Batch, Work]] = {}
        self._trial: dict[tuple[int, int], tuple[Batch, Work]] = {}  # kept, as graphs' memory goes with the last one
        self._usable: bool | None = None  # until it is checked

    def takes(self, batch: Batch) -> bool:
        return bool(self._usable) and batch.input_ids.shape[1] < MAX_TOKENS

    def check(self, model: nn.Module, batches: Iterable[Batch], counts: Counts) -> None:
        """Try graphs on the first micro-batch that suits them. Call it between steps, while there is no gradient."""
        if self._usable is None:
            pieces = (piece for batch in batches for piece in batch.split(TOKEN_STEP))
            if trial := next((piece for piece in pieces if piece.input_ids.shape[1] < MAX_TOKENS), None):
                matched = passes(GRAPHS, self._device, lambda: self.matches(model, trial, counts))
                self._usable = matched and self._usable is None

    def matches(self, model: nn.Module, batch: Batch, counts: Counts) -> bool:
        """Whether a graph that was recorded on other tokens gives the plain pass's losses and gradient."""

        def outcome(run: Callable[[Batch, Counts], Tensor], inputs: Batch) -> list[Tensor]:
            losses = run(inputs, counts).clone()
            gradients = [x.grad.flatten() for x in model.parameters() if x.grad is not None]
            sample = torch.cat([x[:: -(-len(x) // SAMPLES)] for x in gradients])
            model.zero_grad(set_to_none=False)
            return [losses, sample]

        try:
            model.eval()  # dropout would draw differently
            plain = outcome(self._run, batch)
            outcome(self, replace(batch, input_ids=batch.input_ids.flip(1)))
            replayed = outcome(self, batch) if self._recorded else plain
        finally:
            model.train().zero_grad(set_to_none=False)
            self._trial = self._recorded
            self._recorded = {}
        # Padding changes the kernels, and so the rounding.
        return all(agree(ours, expected, torch.bfloat16) for ours, expected in zip(replayed, plain, strict=True))

    def __call__(self, batch: Batch, counts: Counts) -> Tensor:
        """As `run`, for a batch on the host. The result is valid until the next call."""
        shape = self._shape(batch)
        batch = batch.padded(*shape)
        self._counts.copy_(pinned(torch.tensor(counts, dtype=torch.float32), self._device), non_blocking=True)
        if shape in self._recorded:
            inputs, replay = self._recorded[shape]
            for name, tensor in batch.tensors().items():
                getattr(inputs, name).copy_(pinned(tensor, self._device), non_blocking=True)
            return replay()
        inputs = batch.to(self._device)
        result, recorded = self._record(lambda: self._run(inputs, Counts(*self._counts)))
        if recorded is None:
            self._usable = False
        else:
            self._recorded[shape] = inputs, recorded
        return result

    def _shape(self, batch: Batch) -> tuple[int, int]:
        """Positions, of which at least one is padding, and attention cells."""
        real = batch.input_ids.shape[1]
        tokens = (real // TOKEN_STEP + 1) * TOKEN_STEP
        cells = int(triangle(batch.lengths).sum()) + tokens - real
        return tokens, max(1 << (cells - 1).bit_length(), MIN_CELLS) if self._maps else 0


def cuda_recorder(stream: torch.cuda.Stream) -> Recorder:
    """A recorder of CUDA graphs. They share memory, which is safe as each result is used before the next graph runs."""
    device = stream.device
    pool = torch.cuda.graph_pool_handle()

    def record(work: Work) -> tuple[Tensor, Work | None]:
        # The real pass doubles as the warm-up that a capture needs. The capture itself computes nothing.
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = work()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        torch.cuda.current_stream(device).wait_stream(stream)
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            say("Training without CUDA graphs: this model reads values back from the GPU during its pass.")
            return result, None
        graph = torch.cuda.CUDAGraph()
        try:  # a capture that fails does not leave its stream, and NCCL's threads may call CUDA meanwhile
            with torch.cuda.stream(stream), torch.cuda.graph(graph, pool, stream, "thread_local"):
                output = work()
        except RuntimeError as error:
            say(f"Training without CUDA graphs: {gist(error)}. If the run fails next, pass --no-graphs.")
            return result, None

        def replay() -> Tensor:
            graph.replay()
            return output

        return result, replay

    return record
