"""The task of a text model."""

import dataclasses
import io

from polystage.cluster.client.pipeline import Pipeline
from polystage.cluster.core.errors import InvalidRequest, RequestError
from polystage.cluster.media.fetch import data_url
from polystage.cluster.tasks.generate.choices import Generation
from polystage.cluster.tasks.generate.input_processor import InputProcessor
from polystage.cluster.tasks.generate.inputs import Conversation, GenerateInput, MaxTokens, SamplingOptions
from polystage.cluster.tasks.generate.messages import TextPart
from polystage.cluster.tasks.generate.sampling_params import COMPLETION_TOKENS
from polystage.cluster.tasks.handler import Handler
from polystage.cluster.tasks.run_input import Reporter, RunInput, as_url
from polystage.models.model import Model
from polystage.models.vision import STAGE as VISION
from polystage.placement.options import Options


class _RunOptions(SamplingOptions):
    max_tokens: MaxTokens | None = None


class GenerateHandler(Handler[GenerateInput]):
    def __init__(self, pipeline: Pipeline, model: Model) -> None:
        super().__init__(pipeline, model)
        self.input_processor = InputProcessor(pipeline, model)
        self.has_chat_template = self.input_processor.text.chats
        self._has_vision = bool(model.vision)
        # A model with a tower may be served with a template that is only for text.
        self._places_pictures = bool(model.vision and model.vision.marks["image"] in self.input_processor.text.template)

    async def generate(self, given: GenerateInput) -> Generation:
        """Check a request in full. Whatever is wrong with it is raised here, before any reply has begun."""
        needs_vision = self._has_vision and given.conversation and given.conversation.media
        await self.pipeline.wait_ready([VISION] * bool(needs_vision) + [self.pipeline.plan.main.name])
        return await self.input_processor.prepare(given)

    async def warm_up(self, question: str) -> str:
        """A short greedy answer, within whatever context was planned. A vision model is also shown a picture."""
        processor, context = self.input_processor, self.pipeline.plan.main.limits.max_model_len
        if self._places_pictures:
            try:
                pictured = GenerateInput(_user_turn(question, [_small_picture()]), max_tokens=1)
                await (await processor.prepare(pictured)).collect()
            except RequestError as error:
                if error.code != "context_length_exceeded":
                    raise
                message = f"A context of {context} has no room for a picture. Raise --max-model-len."
                raise InvalidRequest(message) from None
        asked = self._for_this_model(GenerateInput(_user_turn(question, [])))
        tokens = processor.prompts_of(asked, {}, context)[0].tokens[-(context // 2) :]
        count = min(COMPLETION_TOKENS, context - len(tokens))
        greedy = GenerateInput(prompts=[tokens], sampling=SamplingOptions(temperature=0), max_tokens=count)
        return (await (await processor.prepare(greedy)).collect())[0].text

    @classmethod
    def read_question(cls, question: RunInput, model: Model, options: Options) -> GenerateInput:
        question.check_settings(model.source.name, images=bool(model.vision))
        sampling = _RunOptions(temperature=question.temperature, seed=question.seed, max_tokens=question.max_tokens)
        conversation = _user_turn(question.prompt, [{"url": as_url(each)} for each in question.images])
        return GenerateInput(conversation, sampling=sampling, max_tokens=sampling.max_tokens)

    async def answer(self, given: GenerateInput, reporter: Reporter) -> str:
        text = ""
        async for delta in (await self.generate(self._for_this_model(given))).deltas():
            reporter.reasoning(delta.reasoning)
            reporter.text(delta.text)
            text += delta.text
        return text

    def _for_this_model(self, given: GenerateInput) -> GenerateInput:
        """One with no chat template takes a user's turn as a plain prompt."""
        if self.has_chat_template or not given.conversation or given.conversation.media:
            return given
        texts = [part.text for part in given.conversation.messages[0].content if isinstance(part, TextPart)]
        return dataclasses.replace(given, conversation=None, prompts=texts)


def _user_turn(prompt: str, pictures: list[dict[str, str]]) -> Conversation:
    parts = [*({"type": "image_url", "image_url": each} for each in pictures), {"type": "text", "text": prompt}]
    return Conversation.model_validate({"messages": [{"role": "user", "content": parts}]})


def _small_picture() -> dict[str, str]:
    from PIL import Image

    Image.linear_gradient("L").resize((56, 56)).save(file := io.BytesIO(), "PNG")
    return {"url": data_url(file.getvalue()), "detail": "low"}
