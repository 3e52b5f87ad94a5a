"""Tiny checkpoints with drafters, in their published layouts. Their drafts are right about half of the time.

For that, a target's embeddings are so large that its last token counts for more than its context, and each drafter
passes the embedding on to the same head.
"""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.tiny import SIZES, VOCAB, edit_json, edit_tensors, write_model

HIDDEN = SIZES["hidden_size"]
_LOUDNESS = 12  # an embedding's root mean square. All layers together add about 4
_DEEPSEEK = {"block": "model.layers.3", "norm": "model.layers.3.shared_head.norm"}
_DEEPSEEK |= {each: f"model.layers.3.{each}" for each in ("enorm", "hnorm", "eh_proj")}
_ERNIE = {"block": "model.mtp_block.0", "enorm": "model.mtp_emb_norm.0", "hnorm": "model.mtp_hidden_norm.0"}
_ERNIE |= {"eh_proj": "model.mtp_linear_proj.0"}
_QWEN = {"block": "mtp.layers.0", "enorm": "mtp.pre_fc_norm_embedding", "hnorm": "mtp.pre_fc_norm_hidden"}
_QWEN |= {"eh_proj": "mtp.fc", "norm": "mtp.norm"}
_V4 = {"block": "mtp.0"} | {each: f"mtp.0.{each}" for each in ("enorm", "hnorm", "e_proj", "h_proj", "norm")}
_SPARSE, _ATTENDING = {"first_k_dense_replace": 0}, {"layer_types": ["full_attention"], "tie_word_embeddings": False}
# For each, the names of its MTP layer's parts, and the settings of a model whose one layer is like that one.
MTP = {
    "deepseek-v3": (_DEEPSEEK, _SPARSE),
    "deepseek-v3.2": (_DEEPSEEK, _SPARSE),
    "deepseek-v4": (_V4, {"compress_ratios": [0], "num_hash_layers": 0}),
    "ernie-moe": (_ERNIE, {"moe_layer_start_index": 1}),
    "glm4-moe": (_DEEPSEEK, _SPARSE),
    "glm-5": (_DEEPSEEK, _SPARSE | {"indexer_types": ["full"]}),
    "qwen3.5": (_QWEN, _ATTENDING),
    "qwen3.5-moe": (_QWEN, _ATTENDING),
    "qwen3-next": (_QWEN, _ATTENDING),
}


def _noise(seed):
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.randn(shape, generator=generator)


def _named(tensors, pattern):
    (name,) = (each for each in tensors if re.search(pattern, each))
    return name


def _centre_norms(tensors, name):
    """Qwen3.5's scale by one plus their weight, which would make its layers' updates several times as large."""
    if name.startswith(("qwen3.5", "qwen3-next")):
        tensors.update({key: each - 1 for key, each in tensors.items() if re.search(r"(layer|[qk]_)norm", key)})


def write_target(folder, name="llama", **overrides):
    """A model that can be drafted for."""

    def louden(tensors):
        table = tensors[_named(tensors, r"embed(_tokens)?\.weight$")]
        table *= _LOUDNESS / table.float().std()
        _centre_norms(tensors, name)

    edit_tensors(write_model(folder, name, **{"tie_word_embeddings": False} | overrides), louden)
    return folder


def write_with_mtp(folder, name="deepseek-v3", **overrides):
    """For a name in ``MTP``. Its subfolder ``block`` is a model whose one layer and last norm are the MTP layer's."""
    (names, settings), noise = MTP[name], _noise(1)
    target = load_file(write_target(folder, name, **overrides) / "model.safetensors")
    block = write_model(folder / "block", name, **overrides | settings | {"num_hidden_layers": 1})
    last, centered = r"^(model\.)?norm\.weight$", names is _QWEN
    norm = target[_named(target, last)].float()
    hidden, added = len(norm), {}
    added["norm"] = norm + 0.05 * noise(hidden) * ("norm" in names)
    gains = 1 + 0.2 * noise(2, hidden)
    added["enorm"], added["hnorm"] = gains - float(centered)
    added["e_proj"], added["h_proj"] = torch.diag(_LOUDNESS / gains[0]), noise(hidden, hidden) * hidden**-0.5
    added["e_proj"] += 0.05 * noise(hidden, hidden)
    added["eh_proj"] = torch.cat([added["e_proj"], added["h_proj"]], 1)
    grafted = {f"{names[key]}.weight": each.bfloat16() for key, each in added.items() if key in names}

    def graft(tensors):
        tensors.update({key: each.flip(-1) for key, each in tensors.items()})  # unlike the target's first layer
        _centre_norms(tensors, name)
        tensors[_named(tensors, last)] = added["norm"].bfloat16()
        for key, each in tensors.items():
            if found := re.fullmatch(r"(?:model\.)?layers\.0\.(.*)", key):
                grafted[f"{names['block']}.{found[1]}"] = each.clone()
            elif found := re.search(r"hc_head(?:\.hc)?_(\w+)$", key):
                grafted[f"{names['block']}.hc_head_{found[1]}"] = each.clone()

    edit_tensors(block, graft)
    if names is _DEEPSEEK:
        grafted["model.layers.3.embed_tokens.weight"] = target["model.embed_tokens.weight"].clone()
        grafted["model.layers.3.shared_head.head.weight"] = target["lm_head.weight"].clone()
    edit_tensors(folder, lambda tensors: tensors.update(grafted))
    if names is not _QWEN:
        edit_json(folder / "config.json", ["num_mtp_layers"], num_nextn_predict_layers=1)
    return folder


def write_eagle3(folder, target, speculators=False, layers=1, aux_layers=None, family="llama", **settings):
    """A head for a folder from ``write_target``, with logits for all but every eighth token.

    The original layout is a pickle without an embedding. That of ``speculators`` has a copy of the target's.
    """
    folder.mkdir(exist_ok=True)
    theirs, noise, hidden = load_file(target / "model.safetensors"), _noise(2), HIDDEN
    ids, states = torch.tensor([each for each in range(VOCAB) if each % 8 != 3]), len(aux_layers or range(3))
    shapes = {"self_attn.o_proj": (hidden, hidden), "mlp.gate_proj": (88, hidden), "mlp.up_proj": (88, hidden)}
    shapes |= {"mlp.down_proj": (hidden, 88)}
    tensors, norms = {"fc.weight": noise(hidden, states * hidden) / 1000}, {}
    for number in range(layers):
        layer, inputs = f"layers.{number}" if speculators else "midlayer", hidden * (1 if number else 2)
        own = shapes | {f"self_attn.{key}_proj": (hidden, inputs) for key in "qkv"}
        tensors |= {f"{layer}.{key}.weight": noise(*shape) * shape[1] ** -0.5 for key, shape in own.items()}
        names = ("input_layernorm", "post_attention_layernorm", "hidden_norm")[: 2 if number else 3]
        norms |= {f"{layer}.{each}": hidden for each in names}
        norms |= {f"{layer}.self_attn.{each}_norm": 16 for each in "qk" if family == "qwen3"}
    norms |= {"input_norm": states * hidden} if settings.get("norm_before_fc") else {}
    norms |= {f"fc_norm.{each}": hidden for each in range(states)} if settings.get("fc_norm") else {}
    tensors |= {f"{key}.weight": 1 + 0.2 * noise(size) for key, size in norms.items()}
    # Each row attends mostly to rows of the same token, whose values are that token's embedding.
    first = "layers.0" if speculators else "midlayer"
    embedding = torch.cat([torch.diag(1 / tensors[f"{first}.input_layernorm.weight"]), torch.zeros(hidden, hidden)], 1)
    for key, gain in {"q": 1.5, "k": 1.5, "v": 1}.items():
        tensors[f"{first}.self_attn.{key}_proj.weight"].mul_(0.1).add_(gain * embedding)
    tensors[f"{first}.self_attn.o_proj.weight"] += _LOUDNESS * torch.eye(hidden)
    tensors |= {"norm.weight": theirs["model.norm.weight"], "lm_head.weight": theirs["lm_head.weight"][ids]}
    tensors = {key: each.bfloat16() for key, each in tensors.items()}
    tensors |= {"d2t": ids - torch.arange(len(ids)), "t2d": torch.isin(torch.arange(VOCAB), ids)}

    layer = {"model_type": family, **SIZES, "num_hidden_layers": layers, "num_key_value_heads": 4, "head_dim": 16}
    layer["rope_theta"] = 900.0
    config = {"draft_vocab_size": len(ids), "torch_dtype": "bfloat16"} | settings
    if speculators:
        config |= {"architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3"}
        config |= {"transformer_layer_config": layer, "eagle_aux_hidden_state_layer_ids": aux_layers}
        save_file(tensors | {"embed_tokens.weight": theirs["model.embed_tokens.weight"]}, folder / "model.safetensors")
    else:
        config |= layer | {"architectures": ["LlamaForCausalLM"], "sliding_window": 4, "use_sliding_window": False}
        if aux_layers:  # named by the layers whose outputs they are
            config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [each - 1 for each in aux_layers]}
        torch.save(tensors, folder / "pytorch_model.bin")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_draft_model(folder, target):
    """A copy of any tiny model, with some noise in its weights."""
    noise = _noise(3)

    def blur(tensors):
        for each in (each for each in tensors.values() if each.is_floating_point()):
            each *= 1 + 0.08 * noise(*each.shape)

    edit_tensors(shutil.copytree(target, folder, dirs_exist_ok=True), blur)
    return folder
