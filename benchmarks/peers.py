"""The other ways to distil: the paper's recipe and TRL. Both run a live teacher on padded rows."""

import tempfile
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from inputs import BATCH_SIZE, BATCHES, Inputs
from processes import Clock
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, PrinterCallback, TrainerCallback

from teachercache import TeacherCache
from teachercache.model.loading import load_tokenizer
from teachercache.runtime.devices import choose_device
from teachercache.text.corpus import Corpus
from teachercache.text.text_layout import TextLayout
from teachercache.text.text_options import TextOptions

PADDED_LENGTH = 128


def recipe(inputs: Inputs, cache: Path, clock: Clock) -> None:
    """Yamakoshi et al. in plain PyTorch: rows padded to 128, a live teacher, dense logits."""
    device, batches = choose_device("auto"), list(TeacherCache.open(cache).loader(BATCH_SIZE, attention=False))
    teacher = AutoModelForCausalLM.from_pretrained(inputs.teacher).to(device)
    student = AutoModelForCausalLM.from_config(teacher.config).to(device).train()
    optimizer = torch.optim.AdamW(student.parameters(), 2e-4)
    tokens = np.mean([batch.labels.numel() for batch in batches[1:]])  # its cost is the same for any batch
    for batch in cycle(batches):
        real = (torch.arange(PADDED_LENGTH) < batch.lengths[:, None]).to(device)
        batch = batch.to(device)
        ids = torch.zeros_like(real, dtype=torch.int64).masked_scatter(real, batch.input_ids)
        with torch.no_grad():
            log_p = teacher(input_ids=ids, attention_mask=real, use_cache=False).logits[real].log_softmax(-1)
        log_q = student(input_ids=ids, attention_mask=real, use_cache=False).logits[real].log_softmax(-1)
        loss = F.nll_loss(log_q, batch.labels[0]) + 10 * F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        clock.tick(tokens)


def trl(inputs: Inputs, cache: Path, clock: Clock) -> None:
    """Train with TRL on our batches, each padded to its longest sequence."""
    opened = TeacherCache.open(cache)
    batches = [[opened[i].input_ids for i in batch.indices] for batch in opened.loader(BATCH_SIZE, attention=False)]
    _run_trl(inputs, batches, clock, {}, {})


def trl_at_its_fastest(inputs: Inputs, clock: Clock) -> None:
    """Batches of the whole corpus sorted by length, so with no padding at all; a fused GELU; no clipping.

    An epoch is sampled by cutting that order into equal strata, and taking a batch of the mean length from each.
    """
    corpus = Corpus(inputs.corpus, TextLayout(load_tokenizer(inputs.teacher), TextOptions()))
    batches = []
    for stratum in np.array_split(np.argsort(corpus.lengths, kind="stable"), BATCHES - 1):
        lengths = corpus.lengths[stratum]
        chosen = stratum[np.argsort(abs(lengths - round(lengths.mean())), kind="stable")[:BATCH_SIZE]]
        batches.append([torch.tensor(corpus.read(i, i + 1)[0].arrays["input_ids"].tolist()) for i in chosen])
    mixed = [batch for start in range(4) for batch in batches[start::4]]  # so that each repeat has short and long ones
    _run_trl(inputs, [mixed[2], *mixed], clock, {"activation_function": "gelu_pytorch_tanh"}, {"max_grad_norm": 0})


def _run_trl(
    inputs: Inputs, batches: list[list[Tensor]], clock: Clock, model: dict[str, Any], options: dict[str, Any]
) -> None:
    from datasets import Dataset
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    tokens = cycle(sum(len(ids) - 1 for ids in batch) for batch in batches)

    class Ticking(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            clock.tick(next(tokens))

    def collate(rows: list[dict[str, list[int]]]) -> dict[str, Tensor]:
        labels = pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True, padding_value=-100)
        return {"input_ids": labels.clamp_min(0), "attention_mask": (labels >= 0).long(), "labels": labels}

    teacher = AutoModelForCausalLM.from_pretrained(inputs.teacher, use_cache=False, **model)
    tokenizer = load_tokenizer(inputs.teacher)
    tokenizer.pad_token = tokenizer.eos_token
    config = GKDConfig(
        tempfile.mkdtemp(dir=inputs.work),
        lmbda=0,
        beta=0,
        per_device_train_batch_size=BATCH_SIZE,
        train_sampling_strategy="sequential",
        max_steps=10**6,
        learning_rate=2e-4,
        bf16=False,
        gradient_checkpointing=False,  # on by default, and a third slower
        use_cpu=not torch.cuda.is_available(),
        dataloader_pin_memory=torch.cuda.is_available(),
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    trainer = GKDTrainer(
        AutoModelForCausalLM.from_config(teacher.config),
        teacher,
        config,
        collate,
        Dataset.from_dict({"input_ids": [ids.tolist() for batch in batches for ids in batch]}),
        processing_class=tokenizer,
        callbacks=[Ticking()],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
