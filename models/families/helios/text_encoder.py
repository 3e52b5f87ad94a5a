"""The text encoder, which is transformers' UMT5. A job is a prompt's tokens, and its result has a row for each."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from polystage.models.families.helios.geometry import PROMPT_TOKENS
from polystage.models.layers.external_modules import bind_weights
from polystage.models.stage import BatchModel, BatchStage, FrameLimits
from polystage.models.weight_builder import WeightBuilder


@dataclass(eq=False)
class TextEncoderStage(BatchStage):
    bulky: ClassVar[bool] = True

    config: dict[str, Any]

    def assemble(self, builder: WeightBuilder) -> BatchModel:
        from transformers import UMT5Config, UMT5EncoderModel

        config = UMT5Config(**{key: value for key, value in self.config.items() if key != "quantization_config"})
        with torch.device("meta"):
            encoder: Any = UMT5EncoderModel(config).encoder
        # The config says that the table is not shared, though the files have only the shared one.
        del encoder.embed_tokens
        name = builder.find("shared", "encoder.embed_tokens") or "shared"
        table = builder.matrix(builder.weight(f"{name}.weight", config.vocab_size, config.d_model))
        bind_weights(encoder, builder / "encoder")

        def encode(tokens: list[int]) -> Tensor:
            """Without padding, which would be masked out and thrown away."""
            rows = table.lookup(torch.tensor(tokens).to(builder.ctx.device))
            return encoder(inputs_embeds=rows[None]).last_hidden_state[0]

        return lambda jobs: [encode(each) for each in jobs]

    @property
    def unused(self) -> tuple[str, ...]:
        return (r"^encoder\.embed_tokens\.weight$",)

    def size(self, inputs: list[int]) -> int:
        return len(inputs)

    def dummy_inputs(self, largest: FrameLimits | None) -> list[int]:
        return [0] * (PROMPT_TOKENS if largest else 2)
