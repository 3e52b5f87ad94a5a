"""Tiny vision models in the real layout, pictures to show them, and what transformers makes of both."""

import base64
import copy
import functools
import io
import json

import av
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from tests.support.tiny import MODELS, SIZES, edit_json, edit_tensors, randomise, write_tokenizer

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GLM_TOKENS = [f"<|{end}_of_{kind}|>" for kind in ("image", "video") for end in ("begin", "end")]
GLM_TOKENS += ["<|image|>", "<|video|>"]
TILE_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
TILE_TOKENS += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
FIRST = 261  # the id of the first of each list
GLM_ROPE = {"rope_type": "default", "rope_theta": 500, "partial_rotary_factor": 0.5, "mrope_section": [2, 3, 3]}
_INTERLEAVED = {"rope_type": "default", "mrope_interleaved": True}
_QWEN3 = {"head_dim": 32, "rope_theta": 50, "rope_scaling": _INTERLEAVED | {"mrope_section": [8, 3, 5]}}
_QWEN3_TOWER = {"patch_size": 16, "num_position_embeddings": 25}
_QWEN3_5 = {"rope_parameters": _INTERLEAVED | {"rope_theta": 5, "mrope_section": [1, 1, 1]}}
QWEN = {  # the model type, and the settings of its decoder and of its tower
    "qwen2.5-vl": (
        "qwen2_5_vl",
        {"rope_theta": 50, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}},
        {"window_size": 56, "fullatt_block_indexes": [1], "tokens_per_second": 5},
    ),
    "qwen3-vl": ("qwen3_vl", _QWEN3, _QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1, 2]}),
    "qwen3-vl-moe": (
        "qwen3_vl_moe",
        _QWEN3 | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40},
        _QWEN3_TOWER | {"deepstack_visual_indexes": [0, 2]},
    ),
    "qwen3.5-vl": ("qwen3_5", MODELS["qwen3.5"][1] | _QWEN3_5, _QWEN3_TOWER),
    "qwen3.5-vl-moe": ("qwen3_5_moe", MODELS["qwen3.5-moe"][1] | _QWEN3_5, _QWEN3_TOWER),
}


def _template(**marks):
    parts = "".join(f"{{% if p.type == '{kind}' %}}{mark}{{% endif %}}" for kind, mark in marks.items())
    content = "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    content += "{% if p.type == 'text' %}{{ p.text }}{% endif %}" + parts + "{% endfor %}{% endif %}"
    return "{% for m in messages %}<|{{ m.role }}|>" + content + "<|end|>{% endfor %}<|assistant|>"


def _save(folder, config, tokens, template, processor):
    model = randomise(transformers.AutoModelForImageTextToText.from_config(config))
    model.to(torch.bfloat16).save_pretrained(folder)
    write_tokenizer(folder, tokens, template)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def write_glm(folder, kind="glm4v", **decoder):
    text = SIZES | {"vocab_size": 269, "hidden_size": 128, "max_position_embeddings": 512, "rope_parameters": GLM_ROPE}
    tower = {"depth": 2, "hidden_size": 48, "num_heads": 3, "intermediate_size": 40, "out_hidden_size": 128}
    names = [f"{kind}_{end}_token_id" for kind in ("image", "video") for end in ("start", "end")]
    ids = dict(zip([*names, "image_token_id", "video_token_id"], range(FIRST, FIRST + 6), strict=True))
    config = transformers.AutoConfig.for_model(
        kind, text_config=text | decoder, vision_config=tower | {"image_size": 70}, **ids
    )
    marks = {kind: f"<|begin_of_{kind}|><|{kind}|><|end_of_{kind}|>" for kind in ("image", "video")}
    processor = {"image_processor_type": "Glm46VImageProcessor", "processor_class": "Glm46VProcessor"}
    processor["size"] = {"shortest_edge": 12_544, "longest_edge": 100_000}
    return _save(folder, config, GLM_TOKENS, _template(**marks), processor)


def write_glm_moe(folder):
    if "glm4v_moe" not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks glm4v_moe")
    experts = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
    return write_glm(folder, "glm4v_moe", **experts, routed_scaling_factor=1.5)


def write_qwen(name, folder, published=True):
    """The publisher's layout differs in places from the one that transformers now saves."""
    kind, text, tower = QWEN[name]
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers lacks {kind}")
    text = SIZES | {"vocab_size": 267, "max_position_embeddings": 512} | text
    tower = {"depth": 3, "hidden_size": 48, "num_heads": 2, "intermediate_size": 44, "out_hidden_size": 64} | tower
    names = [f"{each}_token_id" for each in ("vision_start", "vision_end", "image", "video")]
    ids = dict(zip(names, range(FIRST, FIRST + 4), strict=True))
    config = transformers.AutoConfig.for_model(kind, text_config=copy.deepcopy(text), vision_config=dict(tower), **ids)
    marks = {each: f"<|vision_start|><|{each}_pad|><|vision_end|>" for each in ("image", "video")}
    if kind == "qwen2_5_vl":
        processor = {"min_pixels": 3136, "max_pixels": 50_000}
    else:
        processor = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        video = processor | {"size": {"shortest_edge": 4096, "longest_edge": 120_000}}
        (folder / "video_preprocessor_config.json").write_text(json.dumps(video))
        processor["size"] = {"shortest_edge": 4096, "longest_edge": 50_000}
    _save(
        folder, config, QWEN_TOKENS, _template(**marks), processor | {"image_processor_type": "Qwen2VLImageProcessor"}
    )
    if published and kind == "qwen2_5_vl":
        edit_json(folder / "config.json", drop=["text_config"], **text)
    elif published:
        edit_json(folder / "config.json", text_config=text)
    if published and kind == "qwen3_vl_moe":
        edit_tensors(folder, lambda every: every.update({k: each.mT for k, each in every.items() if "experts" in k}))
    return folder


def write_idefics(folder):
    text = SIZES | {"model_type": "llama", "vocab_size": 303, "max_position_embeddings": 512}
    tower = {"hidden_size": 48, "intermediate_size": 56, "num_hidden_layers": 2, "num_attention_heads": 3}
    tower |= {"image_size": 64, "patch_size": 8}
    config = transformers.Idefics3Config(text_config=text, vision_config=tower, image_token_id=FIRST, pad_token_id=257)
    processor = {"image_processor_type": "Idefics3ImageProcessor", "processor_class": "Idefics3Processor"}
    processor |= {"size": {"longest_edge": 192}, "max_image_size": {"longest_edge": 64}}
    (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": 16}))
    return _save(folder, config, TILE_TOKENS, _template(image="<image>"), processor)


def picture(width, height, seed=0):
    """Smooth colours, which survive being resized and compressed."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, form="PNG", **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def movie(frames, rate, form="matroska", codec="ffv1", pixels="bgr0"):
    """Lossless, by default."""
    with av.open(file := io.BytesIO(), "w", form) as container:
        stream = container.add_stream(codec, rate, width=frames[0].width, height=frames[0].height, pix_fmt=pixels)
        for frame in [*map(av.VideoFrame.from_image, frames), None]:
            container.mux(stream.encode(frame))
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def video_part(frames, rate):
    return {"type": "video_url", "video_url": {"url": data_url(movie(frames, rate))}}


def chat(*parts):
    """A user's message of texts, pictures, and parts that are already in the API's form."""

    def part(each):
        if isinstance(each, Image.Image):
            return {"type": "image_url", "image_url": {"url": data_url(encoded(each))}}
        return {"type": "text", "text": each} if isinstance(each, str) else each

    return [{"role": "user", "content": list(map(part, parts))}]


@functools.cache
def vision_reference(folder):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")
    return model.float().eval()


def reference_inputs(folder, *parts, **settings):
    """What transformers' own template, tokenizer and picture processor make of a message."""
    tokenizer, images = transformers.AutoTokenizer.from_pretrained(folder), [p for p in parts if not isinstance(p, str)]
    content = [{"type": "text", "text": each} if isinstance(each, str) else {"type": "image"} for each in parts]
    text = tokenizer.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
    if not images:
        return dict(tokenizer(text, return_tensors="pt", return_token_type_ids=False))
    if "<image>" in text:
        return dict(
            transformers.AutoProcessor.from_pretrained(folder)(
                text=text, images=images, **settings, return_tensors="pt"
            )
        )
    # The other joint processors need torchvision.
    mark = "<|image|>" if "<|image|>" in text else "<|image_pad|>"
    inputs = dict(transformers.AutoImageProcessor.from_pretrained(folder)(images, **settings, return_tensors="pt"))
    first, *rest = text.split(mark)
    counts = (inputs["image_grid_thw"].prod(1) // 4).tolist()
    text = first + "".join(mark * count + after for count, after in zip(counts, rest, strict=True))
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == tokenizer.convert_tokens_to_ids(mark)).int()}


@torch.no_grad()
def reference_answer(folder, inputs, count):
    """The prompt's tokens, and ``count`` greedy ones."""
    model, prompt = vision_reference(folder), inputs["input_ids"][0].tolist()
    model.generation_config = transformers.GenerationConfig(do_sample=False, max_new_tokens=count)
    model.model.rope_deltas = None
    answer = model.generate(**{"attention_mask": torch.ones_like(inputs["input_ids"])} | inputs)
    return prompt, answer[0, len(prompt) :].tolist()
