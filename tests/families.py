"""A tiny random model of each family that users bring, with the settings that make that family unlike the others."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    Mistral3Config,
    Mistral3ForConditionalGeneration,
    PreTrainedTokenizerFast,
)

import tiny

needs_llama_cpp = pytest.mark.skipif(not shutil.which("convert_hf_to_gguf.py"), reason="needs `make runtimes`")

BASE = {"vocab_size": tiny.VOCAB, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None, "initializer_range": 0.1}
BASE |= {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4, "max_position_embeddings": 512}
DENSE = BASE | {"intermediate_size": 96, "num_key_value_heads": 2}
THETA = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}  # far from any default
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32, "rope_theta": 50.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 50.0}
GEMMA_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 10_000.0},
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 50.0},
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 16}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}

FAMILIES = {
    "GPT-2": ("gpt2", BASE),
    "GPT-NeoX": ("gpt_neox", BASE | {"intermediate_size": 96, "rotary_emb_base": 50, "rotary_pct": 0.5}),
    "Llama": ("llama", DENSE | {"rope_parameters": LLAMA3}),
    "Mistral": ("mistral", DENSE | THETA | {"sliding_window": None}),
    "Mistral 3's wrapper": ("mistral", DENSE | THETA | {"sliding_window": None}),
    "Qwen 2": ("qwen2", DENSE | THETA | {"vocab_size": 416}),
    "Qwen 3": ("qwen3", DENSE | THETA | {"head_dim": 32}),
    "Qwen 3.5": (
        "qwen3_5_text",
        DENSE
        | {"num_hidden_layers": 6, "head_dim": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        | {"rope_parameters": THETA["rope_parameters"] | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}},
    ),
    "Gemma 3": (
        "gemma3_text",
        DENSE
        | {"num_hidden_layers": 8, "head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 8}
        | {"rope_parameters": GEMMA_ROPE},
    ),
    "Gemma 4": (
        "gemma4_text",
        DENSE
        | {"num_hidden_layers": 8, "layer_types": ["sliding_attention", "full_attention"] * 4, "sliding_window": 8}
        | {"head_dim": 16, "global_head_dim": 32, "num_kv_shared_layers": 4, "use_double_wide_mlp": True}
        | {"vocab_size_per_layer_input": tiny.VOCAB, "hidden_size_per_layer_input": 8, "pad_token_id": 1},
    ),
    "SmolLM3": ("smollm3", DENSE | THETA | {"num_hidden_layers": 6}),
    "Phi-2": ("phi", DENSE | {"num_key_value_heads": 4}),
    "Phi-3": ("phi3", DENSE | {"original_max_position_embeddings": 16, "rope_parameters": LONGROPE}),
    "OLMo": ("olmo", DENSE | THETA),
    "OLMo 2": ("olmo2", DENSE | THETA),
    "OLMo 3": ("olmo3", DENSE | {"num_hidden_layers": 6, "sliding_window": 8}),
    "gpt-oss": (
        "gpt_oss",
        DENSE
        | {
            "num_hidden_layers": 4,
            "head_dim": 16,
            "sliding_window": 8,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
        },
    ),
    "DeepSeek-V3": (
        "deepseek_v3",
        DENSE | THETA | EXPERTS | LATENT | {"num_key_value_heads": 4, "first_k_dense_replace": 1},
    ),
    "LFM2": ("lfm2", DENSE | THETA | {"num_hidden_layers": 4, "full_attn_idxs": [3], "block_multiple_of": 32}),
    "Granite 3": (
        "granite",
        DENSE | THETA | {"residual_multiplier": 0.5, "attention_multiplier": 0.1, "logits_scaling": 0.5},
    ),
    "Granite 4": (
        "granitemoehybrid",
        DENSE
        | MAMBA
        | {"layer_types": ["mamba", "mamba", "attention"], "num_local_experts": 0, "num_experts_per_tok": 0}
        | {"shared_intermediate_size": 96, "position_embedding_type": "nope"},
    ),
    "Nemotron-H": (
        "nemotron_h",
        DENSE
        | {"num_hidden_layers": 5, "hybrid_override_pattern": "M-M*-", "head_dim": 16, "mamba_num_heads": 8}
        | {"mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 1, "chunk_size": 16},
    ),
}


def _like_gemmas():
    """A tokenizer that falls back on bytes, the only kind that llama.cpp takes for Gemma 4."""
    bpe = Tokenizer(models.BPE(byte_fallback=True))
    bpe.normalizer = normalizers.Replace(" ", "▁")
    bpe.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    special = ["<end>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=tiny.VOCAB, special_tokens=special, initial_alphabet=["\n"])
    bpe.train_from_iterator(tiny.LINES, trainer)
    saved = json.loads(bpe.to_str())
    del saved["added_tokens"][1:]
    vocab = saved["model"]["vocab"]  # llama.cpp merges in another order, so only one merge is left
    saved["model"]["vocab"] = {
        token if i < 257 or len(token) == 1 or token == "he" else f"<unused{i}>": i for token, i in vocab.items()
    }
    saved["model"]["merges"] = [["h", "e"]]
    bpe = Tokenizer.from_str(json.dumps(saved))
    return PreTrainedTokenizerFast(tokenizer_object=bpe, bos_token="<end>", eos_token="<end>")


def save(name, folder="teacher"):
    """Save the family's model, and give the part that reads text."""
    kind, settings = FAMILIES[name]
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **copy.deepcopy(settings))
    if name == "Gemma 4":  # which comes only in its wrapper
        config = AutoConfig.for_model("gemma4", text_config=config)
    model = whole = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    if "wrapper" in name:
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        wrapped = Mistral3Config(
            vision_config=vision | {"model_type": "pixtral"}, text_config=config, tie_word_embeddings=False
        )
        whole = Mistral3ForConditionalGeneration(wrapped)
        whole.model.language_model, whole.lm_head = model.model, model.lm_head
    whole.save_pretrained(folder)
    (_like_gemmas() if name == "Gemma 4" else tiny.tokenizer()).save_pretrained(folder)
    if name == "Phi-3":  # as Phi-4's, by which llama.cpp knows that it has no tokenizer.model
        file = Path(folder, "tokenizer_config.json")
        file.write_text(json.dumps(json.loads(file.read_text()) | {"tokenizer_class": "GPT2Tokenizer"}))
    return model
