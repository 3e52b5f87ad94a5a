"""What transformers answers on the real models, worked out once per test run."""

import json
import os
import tempfile
import uuid
from pathlib import Path

import torch.nn.functional as F
import transformers
from filelock import FileLock
from torch.overrides import TorchFunctionMode

from tests.support.tiny import greedy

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


class Widened(TorchFunctionMode):
    """A model with 16-bit weights computes in float32, since each matrix is widened as it is used.

    A float32 copy of the whole of Granite would take 5 GiB.
    """

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.linear:
            args = [each if each is None else each.float() for each in args]
        result = func(*args, **kwargs or {})
        return result.float() if func is F.embedding else result


def as_stored(name):
    """For use under ``Widened``, with experts that are plain linear layers."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager", dtype="auto")
    model.config._experts_implementation = "eager"
    return model


def _ask_transformers(name):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), as_stored(name)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    texts = [tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) for chat in chats]
    prompts = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    with Widened():
        return prompts, [greedy(model, prompt, TOKENS) for prompt in prompts]
