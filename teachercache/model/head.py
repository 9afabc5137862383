"""A model's output layer as plain tensors, so that logits can be made a few tokens at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from teachercache.model.cpu.matmul import aligned_linear, bf16_operands, linear

CHUNK_LOGITS = 2**25  # 128 MB in fp32: 667 tokens of GPT-2. Smaller chunks read the head's weights more often.
GPU_CHUNKS = 8  # times as large, since a GPU's kernels need a thousand tokens to reach their speed


@dataclass(frozen=True)
class Head:
    """logits = softcap · tanh(scale · (hidden · weightᵀ + bias) / softcap); with no cap, no tanh."""

    weight: Tensor  # (V, d)
    bias: Tensor | None = None  # (V,)
    scale: float = 1.0
    softcap: float | None = None
    bf16_values: bool = False  # whether the weight and the states hold only values that bf16 has

    def logits(self, hidden: Tensor) -> Tensor:
        """The (T, V) fp32 logits of (T, d) states. The matmul is in the weight's precision, whatever autocast says."""
        with torch.autocast(hidden.device.type, enabled=False), bf16_operands(self.bf16_values, hidden.device):
            logits = linear(hidden.to(self.weight.dtype), self.weight, self.bias)
        return self.finish(logits.float())

    def aligned_logits(
        self, hidden: Tensor, matrix: Tensor | None = None, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """As `logits` but faster, without gradient, and with spare columns of minus infinity, which no softmax sees.

        `matrix` stands in for the weight. It may have another precision, and spare rows.
        """
        matrix = self.weight if matrix is None else matrix
        size = len(self.weight)
        with bf16_operands(self.bf16_values, hidden.device):
            logits = aligned_linear(hidden.to(matrix.dtype), matrix).to(dtype)
        if self.bias is not None:
            logits[:, :size] += self.bias
        logits = self.finish(logits)
        logits[:, size:].fill_(-torch.inf)
        return logits

    def finish(self, logits: Tensor) -> Tensor:
        """Scale and cap the linear layer's output, which is overwritten."""
        if self.softcap is not None:
            return logits.mul_(self.scale / self.softcap).tanh_() * self.softcap
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def chunks(self, tokens: int) -> Iterator[slice]:
        """Split the tokens into equal chunks whose logits fit in CHUNK_LOGITS."""
        logits = CHUNK_LOGITS * (GPU_CHUNKS if self.weight.is_cuda else 1)
        number = -(-tokens // max(logits // len(self.weight), 1))
        return (slice(tokens * i // number, tokens * (i + 1) // number) for i in range(number))

    def mean_kls(self, teacher: Tensor, students: Sequence[Tensor]) -> list[float]:
        """KL(teacher ‖ student) per token for each student, where all are (T, d) states. NaN counts as infinite."""
        sums = teacher.new_zeros(len(students), dtype=torch.float32)
        for chunk in self.chunks(len(teacher)):
            logprobs = self.logits(teacher[chunk]).log_softmax(-1)
            probs = logprobs.exp()
            for index, student in enumerate(students):
                sums[index] -= self.logits(student[chunk]).log_softmax(-1).sub_(logprobs).mul_(probs).sum()
        return (sums / len(teacher)).nan_to_num(torch.inf).tolist()

    def rows(self, ids: Tensor) -> "Head":
        """The head of these tokens alone."""
        bias = None if self.bias is None else self.bias[ids]
        return replace(self, weight=self.weight.index_select(0, ids), bias=bias)

    def in_fp32(self) -> "Head":
        """bf16 would round a logit of 20 to the nearest eighth."""
        return replace(self.to(torch.float32), bf16_values=self.weight.dtype == torch.bfloat16)

    def to(self, where: torch.device | torch.dtype) -> "Head":
        return replace(self, weight=self.weight.to(where), bias=None if self.bias is None else self.bias.to(where))
