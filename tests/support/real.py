"""What transformers answers on the real models, worked out once per test run."""

import json
import os
import tempfile
import uuid
from pathlib import Path

from filelock import FileLock
from transformers import AutoTokenizer

from tests.support.tiny import greedy, reference

QUESTIONS = ["What is the capital of France?", "Write a haiku about rain.", "用中文说你好, then count to five."]
TOKENS = 16
_RUN = os.environ.get("PYTEST_XDIST_TESTRUNUID") or uuid.uuid4().hex


def expected_answers(name):
    """The questions' prompts, and ``TOKENS`` greedy tokens for each."""
    path = Path(tempfile.gettempdir(), f"polystage-{_RUN}-{name.replace('/', '-')}.json")
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            path.write_text(json.dumps(_ask_transformers(name)))
        return json.loads(path.read_text())


def _ask_transformers(name):
    tokenizer, model = AutoTokenizer.from_pretrained(name), reference(name)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    texts = [tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) for chat in chats]
    prompts = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    return prompts, [greedy(model, prompt, TOKENS) for prompt in prompts]
