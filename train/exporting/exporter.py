"""`tc export` as a function: convert, quantise, and compare what llama.cpp serves with the model itself."""

import copy
import json
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F
from transformers import PreTrainedModel

from teachercache.errors import TeacherCacheError
from teachercache.model.finding import ModelSource, find_model
from teachercache.model.loading import UNCUT_TOKENIZER
from teachercache.model.model_files import save_model
from teachercache.model.model_options import DeviceOptions
from teachercache.model.prefixes import common_length
from teachercache.model.text_settings import layout_of, trained_options
from teachercache.runtime.devices import choose_device
from teachercache.runtime.files import staged
from teachercache.runtime.terminal import say
from teachercache.text.chat.messages import Conversation
from teachercache.text.text_layout import TextLayout
from teachercache.train.exporting import converter_driver
from teachercache.train.exporting.llama_cpp import CONVERTER, check_type, find_program, run_program, served
from teachercache.train.shrinking.layer_search import LayerProbe

POSITIONS = 24  # that are compared
TOP = 20
# The most KL that so many bits a weight explain.
LIMITS = {30: 0.002, 15: 0.02, 8: 0.2, 4: 2.0, 0: 6.0}
QUESTION = (
    "I'm planning a walk of 125 km along the coast, and we'll leave on 3 May.  Mara says it's \"too far\" for one "
    "week; her brother (who's walked it twice) disagrees. The café at Saint-Malo opens at 8:30, and the last ferry "
    "leaves at six.\n\nHow far should we go each day, and what would you pack for the rain?"
)


@dataclass(frozen=True)
class Export:
    file: Path
    type: str
    bytes: int
    kl: float  # from the model to the file in llama.cpp, on a short text


def export(
    model: str | Path, gguf: str, out: str | Path, config: DeviceOptions | None = None, results: str | Path = "results"
) -> Export:
    """Write a model as a GGUF file of llama.cpp's type `gguf`. Nothing is written unless the two agree."""
    config = config or DeviceOptions()
    kind = check_type(gguf)
    out = Path(out).expanduser()
    if os.path.lexists(out):
        raise TeacherCacheError(f"{out} exists. Move it, or choose another --out.")
    source = find_model(str(model), results, None, config.allow_pickle)
    layout = layout_of(source, trained_options(source))
    with staged(out) as draft, tempfile.TemporaryDirectory(prefix=".", dir=out.parent) as scratch:
        whole = Path(scratch, "whole.gguf")
        say("Converting with llama.cpp.")
        convert(source.load(), layout, whole)
        reference = Reference(source, layout, config.device)
        reference.compare(whole, "the unquantised file")
        run_program(f"quantise to {kind}", "llama-quantize", whole, draft, kind)
        kl = reference.compare(draft, kind)
    return Export(out, kind, out.stat().st_size, kl)


def convert(model: PreTrainedModel, layout: TextLayout, out: Path) -> None:
    """Write an unquantised file that has the layout's template and stop tokens."""
    tokenizer = layout.tokenizer
    text = model.config.get_text_config()
    metadata = {}
    others = [x for x in tokenizer.convert_tokens_to_ids(layout.template.stops) if x != tokenizer.eos_token_id]
    for name, token in zip(("eot_token_id", "eom_token_id"), others, strict=False):
        metadata[f"tokenizer.ggml.{name}"] = token
    if text.model_type == "gpt2" and text.n_inner:  # for these two, the converter assumes four times the width
        metadata["gpt2.feed_forward_length"] = text.n_inner
    if text.model_type == "phi":
        metadata["phi2.feed_forward_length"] = text.intermediate_size
    _add_unused_weights(model)
    with tempfile.TemporaryDirectory(prefix=".", dir=out.parent) as scratch:
        folder = Path(scratch, "student")  # which names the model in the file
        save_model(model, tokenizer, folder)
        if not tokenizer.chat_template:  # or servers would wrap each prompt in a template of their own choice
            (folder / "chat_template.jinja").write_text(layout.plain_template, "utf-8")
        settings = json.loads((folder / "config.json").read_bytes())
        rope = settings.get("rope_parameters") or {}
        if rope.get("rope_type") == "llama3":  # the converter looks for it only here
            settings["original_max_position_embeddings"] = rope["original_max_position_embeddings"]
        (folder / "config.json").write_text(json.dumps(settings))
        precision = {torch.bfloat16: "bf16", torch.float16: "f16"}.get(model.dtype, "f32")
        driver = [
            "-P",
            converter_driver.__file__,
            find_program(CONVERTER),
            json.dumps(metadata),
            folder / UNCUT_TOKENIZER,
        ]
        run_program("convert the model", sys.executable, *driver, folder, "--outfile", out, "--outtype", precision)


def _add_unused_weights(model: PreTrainedModel) -> None:
    """Add the weights that llama.cpp asks for and that change nothing. The model can then be saved, but not run."""
    for attention in [x for x in model.modules() if getattr(x, "is_kv_shared_layer", False)]:  # Gemma 4's
        attention.k_proj = copy.deepcopy(attention.q_proj)
        attention.k_proj.weight.data = attention.q_proj.weight[:: attention.num_key_value_groups].contiguous()
        attention.k_norm = copy.deepcopy(attention.q_norm)

    config = model.config
    if config.model_type != "qwen2" or not getattr(config, "head_dim", None):
        return
    # Its heads must fill the width, so those that were cut come back as zeros.
    heads = config.hidden_size // config.head_dim
    groups = config.num_key_value_heads
    each = config.num_attention_heads // groups
    whole_groups = next(n for n in range(groups, heads + 1) if heads % n == 0 and heads // n >= each)
    for name, weight in model.named_parameters():
        if "self_attn" in name:
            rows = weight.T if "o_proj" in name else weight.view(len(weight), -1)
            rows = rows.unflatten(0, (groups, -1, config.head_dim))
            spare = 0 if "k_proj" in name or "v_proj" in name else heads // whole_groups - each
            rows = F.pad(rows, (0, 0, 0, 0, 0, spare, 0, whole_groups - groups)).flatten(0, 2).squeeze(1)
            weight.data = (rows.T if "o_proj" in name else rows).contiguous()
    config.update({"num_attention_heads": heads, "num_key_value_heads": whole_groups})


class Reference:
    """A model's own predictions along one prompt, in fp32."""

    @torch.no_grad()
    def __init__(self, source: ModelSource, layout: TextLayout, device: str) -> None:
        # Layer by layer, so that a model is never whole in fp32.
        probe = LayerProbe(source.load(), choose_device(device), streamed=True)
        model = probe.packed.model
        self._parameters = model.num_parameters()
        self._layout = layout
        self._prompt = layout.prompt_ids(Conversation.asking(QUESTION))
        self._ids = self._prompt[: (layout.context or 2**31) - 2]
        logits = model(input_ids=torch.tensor([self._ids], device=model.device), use_cache=False).logits[0]
        self._probs = logits.float().softmax(-1).cpu().numpy()

    def compare(self, file: Path, name: str) -> float:
        """Serve a file, and give its mean KL from the model. Refuses other tokens, or more KL than its bits explain."""
        tokenizer = self._layout.tokenizer
        # The server reports nothing for a drawn token that is half of a character, so it is made to draw a whole one.
        options = {
            "n_predict": 1,
            "n_probs": TOP,
            "logit_bias": [[tokenizer.encode("a", add_special_tokens=False)[-1], 1e4]],
        }
        kls = []
        with served(file, len(self._ids) + 8) as server:
            prompt = server.ask("apply-template", messages=[{"role": "user", "content": QUESTION}])["prompt"]
            tokens = server.ask("tokenize", content=prompt, add_special=True)["tokens"]
            for place in np.unique(np.linspace(1, len(self._ids) - 1, POSITIONS, dtype=int)):
                [reply] = server.ask("completion", prompt=self._ids[: place + 1], **options)["completion_probabilities"]
                q = np.exp([each["logprob"] for each in reply["top_logprobs"]])
                p = self._probs[place, [each["id"] for each in reply["top_logprobs"]]]
                p, q = (np.append(x, 1 - x.sum()).clip(1e-7) for x in (p, q))  # all other tokens count as one
                kls.append(p @ np.log(p / q))
        # A template that prints the date has today's there, so only what follows the question's start is compared.
        is_dated = "strftime_now" in str(tokenizer.chat_template)
        compared = slice(-len(tokenizer.encode(QUESTION)), None) if is_dated else slice(None)
        if tokens[compared] != self._prompt[compared]:
            first = common_length(tokens, self._prompt)
            theirs, ours = (tokenizer.convert_ids_to_tokens(ids[first : first + 3]) for ids in (tokens, self._prompt))
            raise TeacherCacheError(
                f"No file was written: llama.cpp reads a prompt as {theirs} from token {first}, where the model's own "
                f"tokenizer and template give {ours}. Serve the folder with transformers or vLLM."
            )
        kl = float(np.mean(kls))
        limit = next(most for bits, most in LIMITS.items() if 8 * file.stat().st_size / self._parameters >= bits)
        if not kl <= limit:
            raise TeacherCacheError(
                f"No file was written: in llama.cpp, {name} has a KL of {kl:.3f} from the model, and its bits explain "
                f"{limit:g}. Choose a wider type or, if that is no cure, serve the folder with transformers or vLLM."
            )
        return kl
