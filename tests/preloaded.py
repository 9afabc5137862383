"""What the processes of `children` fork from: every slow import is done once, here."""

import gc
from importlib import import_module

OURS = ["app", "cache.build", "evaluate.evaluation", "generation.answering", "generation.local"]
OURS += ["train.distilling.distiller", "train.sweeps.running"]
OTHERS = ["hypothesis.strategies", "pandas", "pytest", "tiny", "transformers.models.gpt2.modeling_gpt2", "zarr"]
OTHERS += ["torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"]

gc.disable()
for name in [*(f"teachercache.{name}" for name in OURS), *OTHERS]:
    import_module(name)
# The first model that is loaded or saved compiles a thousand patterns.
import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("gpt2")
gc.freeze()
gc.enable()
