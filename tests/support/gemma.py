"""A tiny Gemma 3 with a vision tower, in the published layout."""

import copy

import transformers

from tests.support.tiny import MODELS, SIZES, randomise, write_tokenizer


def write_gemma3(folder, tied=True):
    eyes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=copy.deepcopy(SIZES | MODELS["gemma3"][1]),
        vision_config=eyes | {"image_size": 32},
        mm_tokens_per_image=4,
        tie_word_embeddings=tied,
    )
    randomise(transformers.Gemma3ForConditionalGeneration(config)).save_pretrained(folder)
    write_tokenizer(folder)
    return folder
