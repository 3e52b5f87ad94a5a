"""The least that must be said of five published models in order to plan them. Whatever is left out has its default."""

import json

_ERNIE = {
    "model_type": "ernie4_5_moe",
    "dtype": "bfloat16",
    "quantization_config": {"quantization": "mix_quant"}
    | dict.fromkeys(("dense_quant_type", "moe_quant_type"), "block_wise_fp8"),
    "vocab_size": 103_424,
    "tie_word_embeddings": False,
    "hidden_size": 8192,
    "num_hidden_layers": 54,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "moe_layer_start_index": 3,
    "intermediate_size": 28_672,
    "moe_num_experts": 64,
    "moe_k": 8,
    "moe_intermediate_size": 3584,
    "num_nextn_predict_layers": 1,
    "moe_num_shared_experts": 0,
}

_GLM = {
    "model_type": "glm4v",
    "dtype": "bfloat16",
    "text_config": {
        "vocab_size": 151_552,
        "hidden_size": 4096,
        "num_hidden_layers": 40,
        "num_attention_heads": 32,
        "intermediate_size": 13_696,
        "max_position_embeddings": 131_072,
        "rope_parameters": {"rope_theta": 500_000, "mrope_section": [8, 12, 12]},
    },
}

_DRAMA = {
    "model_type": "fish_omni",
    "dtype": "bfloat16",
    "quantization_config": {
        "quant_method": "bsgemm-moe",
        "weight_block_size": [128, 128],
        "activation_scheme": "dynamic",
    },
    "eos_token_id": 248_046,
    "semantic_start_token_id": 248_099,
    "semantic_end_token_id": 248_099 + 4095,
    "text_config": {
        "vocab_size": 252_288,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_attention_heads": 16,
        "max_position_embeddings": 262_144,
        "rope_theta": 1e7,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "mamba_ssm_dtype": "float32",
    },
    "audio_decoder_config": {
        "num_codebooks": 10,
        "vocab_size": 4096,
        "shared_enrichment_layers": 4,
        "intermediate_size": 6144,
        "head_dim": 256,
        "rotary_percent": 0.25,
        "rope_base": 1e7,
        "norm_eps": 1e-6,
    },
}

_VOCOS = {"input_channels": 1024, "out_channels": 1024, "vocos_num_layers": 12}
_VOCOS |= {"vocos_dim": 384, "vocos_intermediate_dim": 2048}
_SPARK = {
    "config.yaml": {"ref_segment_duration": 6},
    "LLM/config.json": {
        "model_type": "qwen2",
        "dtype": "bfloat16",
        "eos_token_id": 151_645,
        "rope_theta": 1e6,
        "vocab_size": 166_000,
        "tie_word_embeddings": True,
        "hidden_size": 896,
        "num_hidden_layers": 24,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
        "intermediate_size": 4864,
    },
    "BiCodec/config.yaml": {
        "audio_tokenizer": {
            "encoder": _VOCOS,
            "prenet": _VOCOS,
            "quantizer": {"codebook_size": 8192, "codebook_dim": 8},
            "speaker_encoder": {"token_num": 32, "latent_dim": 128},
            "decoder": {"input_channel": 1024, "channels": 1536, "rates": [8, 5, 4, 2], "kernel_sizes": [16, 11, 8, 4]},
            "mel_params": {"sample_rate": 16_000, "num_mels": 128, "mel_fmin": 10}
            | {"n_fft": 1024, "win_length": 640, "hop_length": 320},
        }
    },
    "wav2vec2-large-xlsr-53/preprocessor_config.json": {},
    "wav2vec2-large-xlsr-53/config.json": {
        "feat_extract_norm": "layer",
        "do_stable_layer_norm": True,
        "conv_bias": True,
        "conv_dim": [512] * 7,
        "conv_kernel": [10] + [3] * 4 + [2] * 2,
        "conv_stride": [5] + [2] * 6,
        "num_conv_pos_embeddings": 128,
        "num_conv_pos_embedding_groups": 16,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "intermediate_size": 4096,
    },
}

_HELIOS = {
    "model_index.json": {"_class_name": "HeliosPyramidPipeline", "is_distilled": True},
    "scheduler/scheduler_config.json": {},
    "text_encoder/config.json": {"vocab_size": 256_384, "d_model": 4096, "num_layers": 24}
    | {"num_heads": 64, "d_kv": 64, "d_ff": 10_240},
    "transformer/config.json": {
        "num_layers": 40,
        "num_attention_heads": 40,
        "attention_head_dim": 128,
        "ffn_dim": 13_824,
        "in_channels": 16,
        "text_dim": 4096,
        "freq_dim": 256,
        "rope_dim": [44, 42, 42],
    },
    "vae/config.json": {"z_dim": 16, "latents_mean": [0] * 16, "latents_std": [1] * 16},  # no size depends on these
}

CONFIGS = {
    "ERNIE-4.5-300B-A47B-FP8-Paddle": {"config.json": _ERNIE},
    "GLM-4.6V-Flash": {"config.json": _GLM, "preprocessor_config.json": {"size": {"longest_edge": 9_633_792}}},
    "drama-3": {"config.json": _DRAMA},
    "Spark-TTS-0.5B": _SPARK,
    "Helios-Distilled": _HELIOS,
}


def write_configs(folder, name):
    for file, values in CONFIGS[name].items():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text(json.dumps(values))  # which is YAML too
    return folder
