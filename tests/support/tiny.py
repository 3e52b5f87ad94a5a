"""Tiny random checkpoints in the real layout, written by transformers, which is also their reference."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
VOCAB = 263  # odd, so that it divides among neither ranks nor vector lanes

SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": 257,
}
STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 64}
_HYBRID = {"head_dim": 24, "linear_key_head_dim": 20, "linear_value_head_dim": 12}
_HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_LATENT = {"num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 40, "qk_nope_head_dim": 12, "v_head_dim": 20}
_LATENT |= {"qk_rope_head_dim": 8, "first_k_dense_replace": 1, "moe_intermediate_size": 40}
_LATENT |= {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
_INDEXED = _LATENT | {"index_n_heads": 18, "index_head_dim": 14, "index_topk": 13}
_DEEPSEEK_YARN = {"rope_scaling": {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, **STRETCHED}}
MODELS = {
    "llama": ("llama", {}),
    "llama-biased-tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama-linear": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
    "llama-dynamic": ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
    "llama-3": (
        "llama",
        {"rope_scaling": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCHED}},
    ),
    "llama-yarn": ("llama", {"rope_scaling": {"rope_type": "yarn", **STRETCHED}}),
    "llama-yarn-tuned": (
        "llama",
        {
            "rope_scaling": {"rope_type": "yarn", "beta_fast": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5}
            | {"truncate": False, **STRETCHED}
        },
    ),
    "llama-longrope": (
        "llama",
        {
            "rope_scaling": {"rope_type": "longrope", "short_factor": [1.0, 1.5] * 4, "long_factor": [3.0] * 8}
            | {"factor": 2.0, "original_max_position_embeddings": 128},
            "original_max_position_embeddings": 128,
        },
    ),
    "mistral": ("mistral", {"sliding_window": 19, "head_dim": 40}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 1}),
    "qwen2-wide": ("qwen2", {"num_attention_heads": 12, "num_key_value_heads": 3, "hidden_size": 96}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3-moe": (
        "qwen3_moe",
        {"num_experts": 7, "num_experts_per_tok": 2, "moe_intermediate_size": 40, "mlp_only_layers": [1]},
    ),
    "qwen3-moe-normalised": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "norm_topk_prob": True}
        | {"decoder_sparse_step": 2},
    ),
    "qwen3.5": (
        "qwen3_5_text",
        _HYBRID | {"full_attention_interval": 2, "tie_word_embeddings": True, "attention_bias": True},
    ),
    "qwen3.5-moe": (
        "qwen3_5_moe_text",
        {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40, "shared_expert_intermediate_size": 24}
        | {"layer_types": ["full_attention", "linear_attention", "linear_attention"], **_HYBRID}
        | {"rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 1], "mrope_interleaved": True}},
    ),
    "deepseek-v3": ("deepseek_v3", _LATENT | _DEEPSEEK_YARN),
    "deepseek-v3.2": ("deepseek_v32", _INDEXED | _DEEPSEEK_YARN),
    "deepseek-v4": (
        "deepseek_v4",
        {"num_attention_heads": 6, "num_key_value_heads": 1, "head_dim": 24, "qk_rope_head_dim": 8, "q_lora_rank": 16}
        | {"o_groups": 3, "o_lora_rank": 16, "sliding_window": 7, "compress_ratios": [0, 4, 128]}
        | {"index_n_heads": 18, "index_head_dim": 16, "index_topk": 3, "n_routed_experts": 6, "num_experts_per_tok": 2}
        | {"num_hash_layers": 2, "swiglu_limit": 1.5, "hc_sinkhorn_iters": 3, "intermediate_size": 96}
        | {"compress_rate_hca": 40, "rope_scaling": {"rope_type": "yarn", **STRETCHED}},
    ),
    "glm-5": ("glm_moe_dsa", _INDEXED | {"n_group": 1, "topk_group": 1, "indexer_types": ["full", "full", "shared"]}),
    "ernie": ("ernie4_5", {"head_dim": 32, "use_bias": True}),
    "ernie-moe": (
        "ernie4_5_moe",
        {"moe_num_experts": 6, "moe_k": 2, "moe_intermediate_size": 40, "moe_num_shared_experts": 2}
        | {"tie_word_embeddings": False},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 5, "sliding_window": 19}),
    "glm4-moe": (
        "glm4_moe",
        {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
        | {"routed_scaling_factor": 2.5, "head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    ),
    "minimax-m2": (
        "minimax_m2",
        {"num_local_experts": 6, "num_experts_per_tok": 2, "head_dim": 32, "rotary_dim": 8, "intermediate_size": 40},
    ),
    "qwen3-next": (
        "qwen3_next",
        {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40, "shared_expert_intermediate_size": 24}
        | {"full_attention_interval": 2, **_HYBRID},
    ),
    "gpt-oss": (
        "gpt_oss",
        {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 96, "head_dim": 32}
        | {"sliding_window": 11, "swiglu_limit": 1.5}
        | {"rope_scaling": {"rope_type": "yarn", "truncate": False, **STRETCHED}},
    ),
    "gemma2": (
        "gemma2",
        {"head_dim": 32, "sliding_window": 11, "query_pre_attn_scalar": 20}
        | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    ),
    "gemma3": (
        "gemma3_text",
        {"head_dim": 32, "sliding_window": 11, "query_pre_attn_scalar": 200, "sliding_window_pattern": 2}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_theta": 900.0, "rope_local_base_freq": 70.0},
    ),
    "granite": (
        "granitemoe",
        {"num_local_experts": 5, "num_experts_per_tok": 2, "tie_word_embeddings": True, "logits_scaling": 0.5}
        | {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.4},
    ),
}
# These have no family of ours.
TRANSFORMERS_BACKEND = {
    "olmo3": (
        "olmo3",
        {"head_dim": 32, "sliding_window": 11, "tie_word_embeddings": True}
        | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    ),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt-neox": ("gpt_neox", {}),
    "cohere": ("cohere", {}),
    "opt": ("opt", {"ffn_dim": 88, "word_embed_proj_dim": 64}),
    "phi3": ("phi3", MODELS["llama-longrope"][1] | {"sliding_window": 40}),
    "vaultgemma": ("vaultgemma", {"head_dim": 16}),
}
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def byte_level(special):
    """One token for each byte, then the special ones."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(special)
    return core


def write_tokenizer(folder, more=(), template=TEMPLATE):
    core = byte_level(["<|start|>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>", *more])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<|start|>", eos_token="<|end|>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)


def write_model(folder, name, dtype=torch.bfloat16, shard="1GB", **overrides):
    family, settings = (MODELS | TRANSFORMERS_BACKEND)[name]
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers lacks {family}")
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(SIZES | settings | overrides)))
    randomise(transformers.AutoModelForCausalLM.from_config(config)).to(dtype).save_pretrained(
        folder, max_shard_size=shard
    )
    write_tokenizer(folder)
    return folder


def randomise(model):
    """The default initialisation leaves biases at zero, norms at one and attention flat, which would hide mistakes."""
    generator = torch.Generator().manual_seed(0)
    for key, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        inputs = parameter[0].numel() if parameter.dim() > 3 else parameter.shape[-1]
        parameter.data = 1 + 0.2 * noise if "norm" in key else noise * inputs**-0.5 * 1.5
    for key, buffer in model.named_buffers():
        if key.endswith("tid2eid"):
            experts = torch.rand(len(buffer), model.config.n_routed_experts, generator=generator).argsort()
            buffer.copy_(experts[:, : buffer.shape[1]])
        if key.endswith("e_score_correction_bias"):
            buffer.copy_(0.2 * torch.randn(buffer.shape, generator=generator))
    return model


def reference(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager").float().eval()


@torch.no_grad()
def greedy(model, prompt, count):
    """``count`` tokens with no stopping and none of the model's generation defaults."""
    model.generation_config = transformers.GenerationConfig(do_sample=False, max_new_tokens=count)
    ids = torch.tensor([prompt])
    return model.generate(ids, attention_mask=torch.ones_like(ids))[0, len(prompt) :].tolist()


def expected_text(folder, prompt, count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer.encode(f"<|user|>{prompt}<|end|><|assistant|>", add_special_tokens=False)
    return tokenizer.decode(greedy(reference(folder), tokens, count), skip_special_tokens=True)


def edit_json(path, drop=(), **changes):
    values = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(values | changes))


def edit_tensors(folder, change):
    """``change`` alters the dict of a one-file checkpoint in place."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
