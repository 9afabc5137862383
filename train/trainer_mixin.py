"""Training from a cache with Hugging Face's `Trainer`, or with a subclass of it such as TRL's `SFTTrainer`."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from accelerate.data_loader import DataLoaderShard
from datasets import Dataset
from torch import Tensor, nn

from teachercache.batches.batch import Batch
from teachercache.batches.loader import Loader
from teachercache.cache.reader import TeacherCache
from teachercache.errors import TeacherCacheError
from teachercache.losses.distillation import Counts, distillation_loss
from teachercache.model.loading import check_fit, check_same_tokens
from teachercache.model.packed import PackedModel
from teachercache.train.engines import touch_all_parameters
from teachercache.train.train_options import LossConfig

if TYPE_CHECKING:
    from transformers import Trainer as _Trainer
else:
    _Trainer = object

_BATCH = "teachercache_batch"


class CacheTrainerMixin(_Trainer):
    """Gives a trainer its batches and its loss from a cache: `class Distiller(CacheTrainerMixin, SFTTrainer): ...`.

    All else is the trainer's own, and an `eval_dataset` is scored as the trainer would score it.
    """

    def __init__(self, *args: Any, cache: TeacherCache | str | Path, loss: LossConfig | None = None, **options: Any):
        self._cache = cache if isinstance(cache, TeacherCache) else TeacherCache.open(cache)
        self._loss_config = loss or LossConfig()
        if "train_dataset" in options:
            raise TeacherCacheError("The cache is the training data. Leave out train_dataset.")
        tokenizer = options.setdefault("processing_class", self._cache.tokenizer)
        check_same_tokens("processing_class", tokenizer, self._cache.tokenizer, "Leave it out to use the cache's.")
        # SFTTrainer demands a data set of its own kind. This one is never read.
        super().__init__(*args, train_dataset=Dataset.from_dict({"input_ids": [[0, 0]], "labels": [[0, 0]]}), **options)
        if self.args.n_gpu > 1 or self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise TeacherCacheError(
                "This trainer runs on one device, or under DDP with one process for each. Start it with torchrun and "
                "without FSDP or DeepSpeed, or use `tc train --fsdp`."
            )
        check_fit(self.model.config, "student", self._cache.manifest.longest, self._cache.tokenizer.vocab_size - 1)
        self.model_accepts_loss_kwargs = self.loss_is_scaled_for_ga = True  # losses are divided by a step's counts

    def get_train_dataloader(self) -> DataLoaderShard:
        args = self.args
        config = self._loss_config
        loader = self._cache.loader(
            args.train_batch_size * args.world_size,
            args.seed if args.data_seed is None else args.data_seed,
            logits=config.uses_logits,
            attention=config.uses_attention,
            rank=args.process_index,
            ranks=args.world_size,
        )
        loader.head = loader.head and loader.head.to(args.device)
        return DataLoaderShard(loader, batch_size=None, collate_fn=lambda batch: {_BATCH: batch})

    def num_examples(self, dataloader: Any) -> int:
        return len(self._cache) if isinstance(dataloader.dataset, Loader) else super().num_examples(dataloader)

    def get_batch_samples(
        self, epoch_iterator: Iterator[dict[str, Batch]], num_batches: int, device: torch.device
    ) -> tuple[list[dict[str, Batch]], Counts]:
        """One step's batches, and their counts over all ranks."""
        step = list(islice(epoch_iterator, num_batches))
        counts = torch.tensor([Counts.of(inputs[_BATCH]) for inputs in step], device=device).sum(0)
        return step, Counts(*self.accelerator.reduce(counts, "sum"))

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if _BATCH not in inputs:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        loss = self._as_forward_pass(model, partial(self._loss, self._packed, inputs[_BATCH], num_items_in_batch))
        return loss * self.args.world_size  # DDP averages the ranks' gradients, which must add up

    @cached_property
    def _packed(self) -> PackedModel:
        return PackedModel(self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model)

    def _loss(self, student: PackedModel, batch: Batch, counts: Counts) -> Tensor:
        loss = torch.zeros((), device=self.args.device)
        config = self._loss_config
        if len(batch.lengths):  # a rank's share of an epoch's last batch may be empty
            batch = batch.to(self.args.device, non_blocking=True)
            with self.accelerator.autocast():
                output = student(batch, attention=config.uses_attention)
            loss = distillation_loss(output, batch, config, whole=counts).loss
        return touch_all_parameters(
            loss, (parameter for parameter in self.model.parameters() if parameter.requires_grad)
        )

    def _as_forward_pass(self, wrapped: nn.Module, work: Callable[[], Tensor]) -> Tensor:
        """Do some work with the model in place of its forward pass, so that the trainer's wrappers see it."""
        model = self.model
        own = self.model.forward

        def forward(work: Callable[[], Tensor]) -> Tensor:
            model.forward = own
            return work()

        model.forward = forward
        try:
            return wrapped(work)
        finally:
            model.forward = own
