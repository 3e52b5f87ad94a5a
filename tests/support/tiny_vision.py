"""Tiny vision models in the real layout, pictures to show them, and what transformers makes of both."""

import base64
import functools
import io
import json

import av
import numpy as np
import torch
import transformers
from PIL import Image

from tests.support.tiny import SIZES, randomise, write_tokenizer

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GLM_TOKENS = [f"<|{end}_of_{kind}|>" for kind in ("image", "video") for end in ("begin", "end")]
GLM_TOKENS += ["<|image|>", "<|video|>"]
TILE_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
TILE_TOKENS += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
FIRST = 261  # the id of the first of either list
GLM_ROPE = {"rope_type": "default", "rope_theta": 500, "partial_rotary_factor": 0.5, "mrope_section": [2, 3, 3]}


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


def write_glm(folder):
    text = SIZES | {"vocab_size": 269, "hidden_size": 128, "max_position_embeddings": 512, "rope_parameters": GLM_ROPE}
    tower = {"depth": 2, "hidden_size": 48, "num_heads": 3, "intermediate_size": 40, "out_hidden_size": 128}
    names = [f"{kind}_{end}_token_id" for kind in ("image", "video") for end in ("start", "end")]
    ids = dict(zip([*names, "image_token_id", "video_token_id"], range(FIRST, FIRST + 6), strict=True))
    config = transformers.Glm4vConfig(text_config=text, vision_config=tower | {"image_size": 70}, **ids)
    marks = {kind: f"<|begin_of_{kind}|><|{kind}|><|end_of_{kind}|>" for kind in ("image", "video")}
    processor = {"image_processor_type": "Glm46VImageProcessor", "processor_class": "Glm46VProcessor"}
    processor["size"] = {"shortest_edge": 12_544, "longest_edge": 100_000}
    return _save(folder, config, GLM_TOKENS, _template(**marks), processor)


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
    # GLM's joint processor needs torchvision.
    inputs = dict(transformers.AutoImageProcessor.from_pretrained(folder)(images, **settings, return_tensors="pt"))
    first, *rest = text.split("<|image|>")
    counts = (inputs["image_grid_thw"].prod(1) // 4).tolist()
    text = first + "".join("<|image|>" * count + after for count, after in zip(counts, rest, strict=True))
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == FIRST + 4).int()}


@torch.no_grad()
def reference_answer(folder, inputs, count):
    """The prompt's tokens, and ``count`` greedy ones."""
    model, prompt = vision_reference(folder), inputs["input_ids"][0].tolist()
    model.generation_config = transformers.GenerationConfig(do_sample=False, max_new_tokens=count)
    model.model.rope_deltas = None
    answer = model.generate(**{"attention_mask": torch.ones_like(inputs["input_ids"])} | inputs)
    return prompt, answer[0, len(prompt) :].tolist()
