"""DistillKit, training from a cache that its own compressor wrote. This runs in DistillKit's environment.

Its capture step needs vLLM, so the compressor is given the teacher's log-probabilities from our cache.
"""

import sys

import torch
from clock import Clock
from datasets import Dataset
from distillkit.configuration import DistillationRunConfig
from distillkit.main import collate_packed_batch, create_signal_source
from distillkit.trainer import DistillationTrainer
from tokenizers import Tokenizer, models
from trainers import fastest_arguments, time_trainer
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from trl import SFTConfig

# Its README's budget setting, which is the cheaper of the two to decode.
COMPRESSOR = {"k": 50, "exact_k": 1, "exact_dtype": "bfloat16", "polynomial_terms": [0, 1, "sqrt"]}
COMPRESSOR |= {"term_dtype": "float32", "residual_bins": [], "delta_encoding": False, "error_diffusion": False}


def main(clock: Clock, student: str, micro_batches: str, precision: str, accumulation: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(student, dtype=torch.float32, use_cache=False)
    vocab_size = model.config.vocab_size
    config = DistillationRunConfig(
        model=student,
        dataset={"train_dataset": {"disk_path": micro_batches}, "prepacked": True},
        teacher={"kind": "dataset", "logprob_compressor": COMPRESSOR | {"d": vocab_size}},
        sequence_length=1024,
        output_path="",
    )
    signals = create_signal_source(config, vocab_size)
    stored = []
    for rows in torch.load(micro_batches):
        logprobs, places = rows["slot_logprobs"].topk(COMPRESSOR["k"])
        packed = signals.compressor.compress_from_sparse(rows["slot_ids"].gather(-1, places), logprobs)
        columns = packed | {name: rows[name] for name in ("input_ids", "labels")}
        stored.append([{name: x[i].tolist() for name, x in columns.items()} for i in range(len(logprobs))])
    arguments = fastest_arguments(precision == "bf16", int(accumulation))
    unused = Tokenizer(models.WordLevel({"end": 0}, "end"))  # the rows are token ids already
    trainer = DistillationTrainer(
        model=model,
        config=config,
        signal_source=signals,
        true_vocab_size=vocab_size,
        train_dataset=Dataset.from_dict({"input_ids": [[number] for number in range(len(stored))]}),
        args=SFTConfig(**arguments, dataset_kwargs={"skip_prepare_dataset": True}),
        data_collator=lambda items: collate_packed_batch(stored[items[0]["input_ids"][0]]),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=unused, eos_token="end"),
    )
    time_trainer(trainer, clock)


if __name__ == "__main__":
    main(Clock.of_program(), *sys.argv[1:])
