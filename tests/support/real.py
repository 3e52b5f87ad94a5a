"""What transformers answers on the real models, worked out once per test run."""

import functools

from transformers import AutoTokenizer

from tests.support.tiny import greedy, reference

QUESTIONS = ["What is the capital of France?", "Write a haiku about rain.", "用中文说你好, then count to five."]
TOKENS = 16


@functools.cache
def expected_answers(name):
    """The questions' prompts, and ``TOKENS`` greedy tokens for each."""
    tokenizer, model = AutoTokenizer.from_pretrained(name), reference(name)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    texts = [tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) for chat in chats]
    prompts = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    return prompts, [greedy(model, prompt, TOKENS) for prompt in prompts]
