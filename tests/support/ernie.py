"""Tiny ERNIE 4.5 checkpoints as Paddle lays them out, each with a PT checkpoint of the same values as its reference."""

import json
import re
import shutil

import sentencepiece
import torch

from tests.support.quantized import fp8
from tests.support.tiny import edit_json, edit_tensors, write_model

# Four ranks can split these, and then cut through blocks of 128.
SIZES = {"vocab_size": 384, "hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 4}
SIZES |= {"intermediate_size": 320, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
PIECES = 350
ADDED = {"<|begin_of_sentence|>": PIECES, "<|end_of_sentence|>": PIECES + 1}
TEMPLATE = (
    "{{ cls_token }}{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}"
    "{{ sep_token if m.role == 'assistant' else '\n' }}{% endfor %}{% if add_generation_prompt %}Assistant: {% endif %}"
)
MIX_QUANT = {"quantization": "mix_quant", "dense_quant_type": "block_wise_fp8", "moe_quant_type": "block_wise_fp8"}
_FUSED = {
    "q_proj": ("qkv_proj", ("q_proj", "k_proj", "v_proj")),
    "gate_proj": ("up_gate_proj", ("gate_proj", "up_proj")),
}


def write_sentence_pieces(folder):
    """In place of the folder's tokenizer: one with no tokenizer.json, whose class transformers does not have."""
    for name in ("tokenizer.json", "chat_template.jinja", "special_tokens_map.json"):
        (folder / name).unlink(missing_ok=True)
    lines = ["User: what is the capital of France?", "Assistant: the quick brown fox jumps over the lazy dog. 你好"]
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=file,
            model_type="bpe",
            vocab_size=PIECES,
            byte_fallback=True,
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            normalization_rule_name="identity",
            minloglevel=2,
        )
    named = dict(zip(("cls_token", "sep_token"), ADDED, strict=True))
    config = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>", **named}
    config |= {"tokenizer_class": "Ernie4_5_Tokenizer", "chat_template": TEMPLATE}
    config["auto_map"] = {"AutoTokenizer": ["tokenization_ernie4_5.Ernie4_5_Tokenizer", None]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "added_tokens.json").write_text(json.dumps(ADDED))


def write_paddle(folder, name="ernie-moe", quantized=True, header=torch.int8, **overrides):
    """Returns a Paddle checkpoint, in block FP8 if ``quantized``, and its float32 PT reference."""
    sizes = SIZES | ({"moe_intermediate_size": 192} if name == "ernie-moe" else {}) | overrides
    exact = write_model(folder / "pt", name, **sizes)
    write_sentence_pieces(exact)
    paddle, values = shutil.copytree(exact, folder / "paddle"), {}

    def linear(tensors, module, sources):
        parts = [values[source] for source in sources]
        weight, stored = torch.cat(parts), {"weight": torch.cat([tensors.pop(source) for source in sources])}
        if quantized and module.endswith("_proj"):
            stored, weight = fp8(weight, header=header, names=("quant_weight", "weight_scale"))
        values.update(zip(sources, weight.split([len(part) for part in parts]), strict=True))
        tensors |= {f"{module}.{key}": tensor.T for key, tensor in stored.items()}

    def convert(tensors):
        for key in tensors:
            if key.endswith(("correction_bias", "gate.weight")):
                # A large bias would choose the same experts for every token.
                tensors[key] = tensors[key].float() / (7 if key.endswith("bias") else 1)
        values.update({key: tensor.float() for key, tensor in tensors.items()})
        for key in list(tensors):
            if found := re.fullmatch(r"(.*\.|)(q_proj|o_proj|gate_proj|down_proj|gate|lm_head)\.weight", key):
                fused, sources = _FUSED.get(found[2], (found[2], [found[2]]))
                linear(tensors, found[1] + fused, [f"{found[1]}{source}.weight" for source in sources])
        for key in list(tensors):
            tensors[re.sub(r"^model\.", "ernie.", key)] = tensors.pop(key)
        for module in ("mtp_block.0.input_layernorm", "mtp_emb_norm.0", "mtp_hidden_norm.0", "mtp_linear_proj.0"):
            tensors[f"ernie.{module}.weight"] = torch.ones(8)

    with torch.random.fork_rng():
        torch.manual_seed(0)
        edit_tensors(paddle, convert)
    edit_tensors(exact, lambda tensors: tensors.update({key: tensor.clone() for key, tensor in values.items()}))
    edit_json(exact / "config.json", ["torch_dtype"], dtype="float32")
    spelled = {"architectures": ["Ernie4_5_MoeForCausalLM" if name == "ernie-moe" else "Ernie4_5_ForCausalLM"]}
    spelled |= {"rope_theta": 500_000, "use_rmsnorm": True, "num_nextn_predict_layers": 1}
    spelled |= {"is_quantized": True, "quantization_config": MIX_QUANT} if quantized else {}
    edit_json(paddle / "config.json", ["rope_parameters"], **spelled)
    return paddle, exact
