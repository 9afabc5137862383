import sys
from functools import partial

import pytest
import torch
from peft import LoraConfig
from transformers import Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

import children
import runs
import tiny
from teachercache import PackedModel, TeacherCache, TeacherCacheError
from teachercache.train import CacheTrainerMixin, LossConfig, distillation_loss

LOSS = LossConfig(kd="both")
RATE = 1e-3
KINDS = {"Trainer": (Trainer, TrainingArguments), "SFTTrainer": (SFTTrainer, partial(SFTConfig, bf16=False))}


def trainer(kind, cache, out="out", model=None, own=None, **arguments):
    base, make = KINDS[kind]
    usual = {"use_cpu": True, "optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant"}
    usual |= {"max_grad_norm": 0, "num_train_epochs": 2, "save_strategy": "no", "disable_tqdm": True}
    made = type("Distiller", (CacheTrainerMixin, base), {})
    return made(model or tiny.model("llama", 1), make(out, **usual | arguments), cache=cache, loss=LOSS, **own or {})


def vector(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def change_by_hand(cache, batch_size):
    student = PackedModel(tiny.model("llama", 1))
    start = vector(student)
    optimizer = torch.optim.SGD(student.parameters(), RATE)
    for epoch in range(2):
        for batch in TeacherCache.open(cache).loader(batch_size, seed=42, epoch=epoch):
            distillation_loss(student(batch, attention=True), batch, LOSS).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return start, vector(student) - start


@pytest.mark.parametrize("kind", KINDS)
def test_a_trainer_takes_the_steps_of_a_plain_loop_and_resumes(caches, kind):
    cache = caches["exact"]
    start, expected = change_by_hand(cache, 16)
    options = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2, "save_strategy": "steps"}
    for resume in (None, "out/checkpoint-5"):
        (made := trainer(kind, cache, save_steps=5, **options)).train(resume)
        assert tiny.distance(vector(made.model) - start, expected) < 1e-3
    assert made.args.gradient_checkpointing == (kind == "SFTTrainer")


def both_trainers(cache):
    for kind in KINDS:
        made = trainer(kind, cache, kind, per_device_train_batch_size=29)
        made.train()
        made.save_model()
    sys.exit(0)


def test_two_ranks_take_the_same_steps_even_when_one_has_no_share(corpus, teacher, tc):
    tc("cache", "build", corpus, "--teacher", teacher, "--limit", 59, "--out", "cache")
    ended = children.on_ranks(2, prepare=partial(both_trainers, "cache"))
    assert [code for code, _ in ended] == [0, 0], ended
    start, expected = change_by_hand("cache", 58)
    for kind in KINDS:
        assert tiny.distance(runs.weights(kind) - start, expected) < 1e-3


def test_sft_trainer_distils_into_adapters_in_its_default_precision(caches):
    own = {"peft_config": LoraConfig(target_modules="all-linear")}
    made = trainer("SFTTrainer", caches["sampled"], own=own, bf16=True, optim="adamw_torch", learning_rate=1e-2)
    made.train()
    batch = next(iter(TeacherCache.open(caches["sampled"]).loader(60)))
    models = tiny.model("llama", 1), made.accelerator.unwrap_model(made.model, False).merge_and_unload()
    before, after = (distillation_loss(PackedModel(model)(batch), batch).logit_kl for model in models)
    assert after < 0.9 * before


def test_a_student_or_data_that_do_not_fit_the_cache_are_refused(caches):
    with pytest.raises(TeacherCacheError, match="Leave out train_dataset"):
        trainer("Trainer", caches["sampled"], own={"train_dataset": []})
    with pytest.raises(TeacherCacheError, match="300"):
        trainer("Trainer", caches["sampled"], model=tiny.model(vocab_size=300))
