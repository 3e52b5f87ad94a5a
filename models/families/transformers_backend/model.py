"""A transformers language model behind our runner: its layers, with our matrices and our paged attention."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from polystage.models.batch import Batch, TokenModel
from polystage.models.families.transformers_backend.modules import ATTENTION, WithoutValues
from polystage.models.phases import Spans

# From a module, [1, heads, rows, size] queries, keys and values, a mask and settings, to [1, rows, heads, size].
Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, Any, dict[str, Any]], Tensor]


class TransformersModel(TokenModel):
    """A step's rows pass as one sequence, which is right if only attention mixes them. ``verify`` checks that."""

    def __init__(self, module: Any) -> None:
        self._module, self._body = module, module.get_decoder()
        self.hidden_size, self.vocab_size = module.config.hidden_size, module.config.vocab_size
        self._output: Any = None

    def embed(self, batch: Batch) -> Tensor:
        """The tokens themselves: a model may do more with them than look them up."""
        return batch.tokens

    def forward(self, batch: Batch, hidden: Tensor) -> Tensor:
        layers = zip(batch.states, batch.indices, strict=True)

        def attend(_: nn.Module, q: Tensor, k: Tensor, v: Tensor, __: Any, settings: dict[str, Any]) -> Tensor:
            queries, keys, values = (each[0].transpose(0, 1).to(v.dtype).contiguous() for each in (q, k, v))
            scale = settings.get("scaling") or q.shape[-1] ** -0.5
            pages, index = next(layers)
            return pages.attend(queries, keys, values, index, scale).view(1, *queries.shape)

        return self.through(hidden, batch.positions, attend)

    def through(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        with WithoutValues() if tokens.is_meta else contextlib.nullcontext():
            output = self._body(
                input_ids=tokens[None], position_ids=positions, use_cache=False, polystage_attend=attend
            )
        self._output = type(output)
        return output.last_hidden_state[0]

    def logits(self, hidden: Tensor, spans: Spans = ()) -> Tensor:
        """The whole model's own code, which may scale or cap them, with its layers' work already done."""
        with _replaced(self._body, "forward", lambda *_, **__: self._output(last_hidden_state=hidden[None])):
            tokens = torch.zeros(1, len(hidden), dtype=torch.int64, device=hidden.device)
            return self._module(input_ids=tokens, use_cache=False).logits[0].float()

    def eager_logits(self, tokens: Tensor) -> Tensor:
        """For one sequence, by the model's own attention and masks."""
        self._module.config._attn_implementation = "eager"
        try:
            return self._module(input_ids=tokens[None], use_cache=False).logits[0].float()
        finally:
            self._module.config._attn_implementation = ATTENTION


@contextlib.contextmanager
def _replaced(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    vars(module)[name] = value
    try:
        yield
    finally:
        del vars(module)[name]
