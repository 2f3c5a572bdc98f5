"""Tiny configs of the designs that generation has to cover."""

from forerun.workloads.core.dispatch import DispatchConfig
from forerun.workloads.core.settings import Settings
from forerun.workloads.frontends.huggingface import HuggingFaceSource

_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "vocab_size": 200,
    "num_hidden_layers": 2,
    "pad_token_id": 0,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "dtype": "bfloat16",
}
_WINDOW = {"head_dim": 16, "sliding_window": 16}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LATENT = {"kv_lora_rank": 24, "q_lora_rank": 40, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
_ROUTING = {"first_k_dense_replace": 1, "n_routed_experts": 8, "n_group": 2, "topk_group": 1}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 16}
_MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 2, "chunk_size": 8}
_INDEXED = {"num_key_value_heads": 4, "index_topk": 12, "index_head_dim": 16, "index_n_heads": 2}


def _config(model_type, name, **more):
    return _SIZES | {"model_type": model_type, "architectures": [f"{name}ForCausalLM"]} | more


CONFIGS = {
    "llama": _config("llama", "Llama"),
    "qwen2": _config("qwen2", "Qwen2"),
    "qwen3": _config("qwen3", "Qwen3", head_dim=32),
    "mistral": _config("mistral", "Mistral", **_WINDOW),
    "mixtral": _config("mixtral", "Mixtral", num_local_experts=8),
    "qwen3_moe": _config("qwen3_moe", "Qwen3Moe", num_experts=8, **_EXPERTS),
    "gemma2": _config("gemma2", "Gemma2", **_WINDOW),
    "gemma3": _config("gemma3_text", "Gemma3", layer_types=["sliding_attention", "full_attention"], **_WINDOW),
    "gpt2": _config("gpt2", "", architectures=["GPT2LMHeadModel"], pad_token_id=None, bos_token_id=1, eos_token_id=2),
    "opt": _config("opt", "OPT", ffn_dim=96, word_embed_proj_dim=64),
    "phi3": _config("phi3", "Phi3"),
    "gpt_oss": _config("gpt_oss", "GptOss", num_local_experts=8, num_experts_per_tok=2, **_WINDOW),
    "deepseek": _config("deepseek_v3", "DeepseekV3", num_key_value_heads=4, **_ROUTING, **_EXPERTS, **_LATENT),
    "lfm2": _config("lfm2", "Lfm2", layer_types=["conv", "full_attention"]),
}
SERVED = [name for name in CONFIGS if name != "lfm2"]
# Designs with a recurrent state, chunked attention or an indexer.
OTHER_MIXERS = {
    "qwen3_5": _config(
        "qwen3_5_moe_text",
        "Qwen3_5Moe",
        layer_types=["linear_attention", "full_attention"],
        head_dim=16,
        num_experts=8,
        shared_expert_intermediate_size=32,
        **_EXPERTS,
        **_DELTA,
    ),
    "nemotron_h": _config(
        "nemotron_h",
        "NemotronH",
        num_hidden_layers=3,
        layers_block_type=["mamba", "attention", "moe"],
        head_dim=16,
        n_routed_experts=8,
        moe_latent_size=24,
        moe_shared_expert_intermediate_size=48,
        **_EXPERTS,
        **_MAMBA,
    ),
    "llama4": _config(
        "llama4_text",
        "Llama4",
        head_dim=16,
        num_local_experts=8,
        intermediate_size_mlp=96,
        attention_chunk_size=16,
        no_rope_layers=[1, 0],
    ),
    "deepseek_v32": _config("deepseek_v32", "DeepseekV32", **_INDEXED, **_ROUTING, **_EXPERTS, **_LATENT),
    "glm5": _config(
        "glm_moe_dsa", "GlmMoeDsa", indexer_types=["full", "shared"], **_INDEXED, **_ROUTING, **_EXPERTS, **_LATENT
    ),
}


def source(name, **changes):
    return HuggingFaceSource(name, (CONFIGS | OTHER_MIXERS)[name] | changes)


def generation(model, target=None, **settings):
    model = source(model) if isinstance(model, str) else model
    return model.capture(
        Settings.parse({"mode": "generate", "seq": 10, "new_tokens": 14} | settings), target or DispatchConfig()
    )
