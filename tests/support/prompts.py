"""From messages with pictures to a prompt and its embeddings, in the test's own process."""

import asyncio

import torch
import transformers

from polystage.cluster.media.fetch import Fetcher
from polystage.cluster.protocols.openai.generate_schema import ChatRequest
from polystage.cluster.tasks.generate.media_reader import MediaReader
from polystage.cluster.tasks.generate.prompts import PromptBuilder
from polystage.engine.request import Embedding, Request
from polystage.models.registry import open_model
from polystage.models.text import Text
from polystage.placement.options import Options
from tests.support.engines import drain, load_once
from tests.support.tiny_vision import vision_reference


def prompt_for(folder, messages, context=512, template=None, **fields):
    model, body = open_model(str(folder)), ChatRequest.model_validate({"messages": messages, **fields})
    prompts = PromptBuilder("tiny", Text(model.source, template), model.vision, context)
    prompts.check_kinds(body.media)

    async def build():
        async with MediaReader(model.vision, context, Fetcher(Options()), lambda: 0).read(body) as shown:
            return prompts.build(body, shown, context)

    return asyncio.run(build())


@torch.no_grad()
def embeddings_of(folder, prompt):
    tower, _ = load_once(folder, stage="vision")
    return [Embedding(run.start, tower([run.pixels])[0], run.digest) for run in prompt.items]


@torch.no_grad()
def check_logprobs(folder, engine, prompt, inputs, of_prompt=True, count=3):
    """That its tokens, and the best logprobs after each, are transformers'. Returns how many tokens were cached."""
    model = vision_reference(folder)
    assert prompt.tokens == inputs["input_ids"][0].tolist()
    assert prompt.positions == model.model.get_rope_index(**inputs)[0][:, 0].T.tolist()
    request = Request("a", prompt.tokens, count, embeddings=embeddings_of(folder, prompt), positions=prompt.positions)
    request.top_logprobs, request.prompt_top_logprobs = 5, 5 if of_prompt else None
    outputs = drain(engine, request)["a"]
    scores = [*(outputs[0].prompt_logprobs or ()), *(score for each in outputs for score in each.logprobs)]
    model.generation_config = transformers.GenerationConfig(do_sample=False, max_new_tokens=count)
    model.model.rope_deltas, inputs = None, inputs | {"attention_mask": torch.ones_like(inputs["input_ids"])}
    logits = model.generate(**inputs, output_logits=True, return_dict_in_generate=True).logits
    wanted = torch.cat([model(**inputs).logits[0, :-1], *logits] if of_prompt else logits).log_softmax(-1)
    model.model.rope_deltas = None
    torch.testing.assert_close(torch.tensor([each[3::2] for each in scores]), wanted.topk(5).values, atol=2e-4, rtol=0)
    return outputs[0].cached
