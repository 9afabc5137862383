import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from teachercache import TeacherCacheError
from teachercache.model import loading

LORA = {"transformer.h.0.attn.c_attn.lora_A.weight": torch.ones(2, 32)}


def test_unmerged_lora_weights_in_a_checkpoint_are_refused(teacher):
    weights = Path(shutil.copytree(teacher, "tuned"), "model.safetensors")
    save_file(load_file(teacher / weights.name) | LORA, weights)
    with pytest.raises(TeacherCacheError, match="LoRA weights that would be ignored"):
        loading.load_model("tuned")
