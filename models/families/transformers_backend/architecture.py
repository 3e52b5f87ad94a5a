"""One of transformers' language models: its config, its modules with no weights in them, and why it may be refused."""

import contextlib
import copy
import difflib
import inspect
import math
import re
import threading
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from polystage.models.checkpoint.source import Source
from polystage.platforms.errors import PolystageError

ATTENTION = "polystage"
_LARGE = 1 << 26  # values. No buffer has so many, and the host need not have room for a parameter that does
_PLAIN_LAYERS = {"attention", "full_attention", "sliding_attention", "chunked_attention"}
# What a failure of transformers' code means, by a pattern for its message.
_CAUSES = {
    r"(?i)meta (tensor|kernel|device)|register_meta|data-dependent": "its shapes depend on its values, so its memory "
    "cannot be planned",
    "polystage_attend": "its attention cannot be replaced",
    "MatrixWeight": "its code uses a layer's weights other than by calling the layer",
}


@dataclass(eq=False)
class Architecture:
    source: Source
    native: Collection[str]  # the model types that have a family of ours

    def refuse(self, why: str, remedy: str = "") -> PolystageError:
        values = self.source.json("config.json") or {}
        kind, classes = str(values.get("model_type")), ", ".join(map(str, values.get("architectures") or ()))
        kin = [each for each in self.native if kind not in self.native and _maker(each) == _maker(kind)]
        nearest = difflib.get_close_matches(kind, kin, 1, cutoff=0)
        other = f"The nearest type that is served is {nearest[0]}; see" if nearest else "Use a model of a type in"
        name = f"{classes} (model_type {kind})" if classes else f"model_type {kind}"
        return PolystageError(f"{name} is not supported: {why}. {remedy}{other} docs/models.md.")

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        """Turn any exception from transformers' code into a short error."""
        try:
            yield
        except PolystageError:
            raise
        except Exception as error:
            cause = str(error).strip().partition("\n")[0][:300]
            known = (why for pattern, why in _CAUSES.items() if re.search(pattern, cause))
            raise self.failure(
                next(known, f"transformers' code for it fails ({type(error).__name__}: {cause})")
            ) from error

    def failure(self, symptom: str) -> PolystageError:
        """Where a model has layers of a special type, those are the cause of whatever went wrong."""
        types = getattr(vars(self).get("config"), "layer_types", None) or ()
        odd = next((each for each in types if each not in _PLAIN_LAYERS), None)
        return self.refuse(f"polystage has no code for its {odd} layers" if odd else symptom)

    @cached_property
    def config(self) -> Any:
        """Transformers' own, of the text model alone."""
        import transformers

        source, values = self.source, self.source.json("config.json") or {}
        if values.get("model_type") not in transformers.CONFIG_MAPPING and not (
            source.trusted and "auto_map" in values
        ):
            if values.get("auto_map"):
                raise PolystageError(f"{source.name} needs code of its own. Read it, and then add --trust-remote-code.")
            why = f"transformers {transformers.__version__} does not know it"
            raise self.refuse(why, "If a later release does, install that. ")
        with self.explained():
            config = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=source.trusted)
            if source.overrides:
                config = type(config).from_dict(values)
            if config.is_encoder_decoder:
                raise self.refuse("it has an encoder")
            text = config.get_text_config()
        if type(text) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not getattr(text, "auto_map", None):
            raise self.refuse("transformers has no class that runs its language model alone")
        return text

    @property
    def config_keys(self) -> set[str]:
        """The keys that its config's class declares, as ``Config.asked`` spells them."""
        kind = type(self.config)
        keys = {*inspect.signature(kind).parameters, *kind.attribute_map}
        if keys & {"rope_parameters", "rope_scaling"}:
            keys |= {"rope_scaling", "rope_theta", "partial_rotary_factor"}
        return keys | {f"text_config.{each}" for each in keys}

    @cached_property
    def skeleton(self) -> Any:
        """Its modules, with our attention in place of their own. Only a copy may be changed."""
        import transformers

        transformers.AttentionInterface.register(ATTENTION, _attention)
        config = copy.deepcopy(self.config)
        vars(config).pop("quantization_config", None)
        with self.explained(), _weightless():
            module = transformers.AutoModelForCausalLM.from_config(
                config, attn_implementation="eager", dtype=torch.float32, trust_remote_code=self.source.trusted
            )
            module.tie_weights()
        module.config._attn_implementation = ATTENTION
        return module


def _maker(model_type: str) -> str:
    return re.split(r"[^a-z]", model_type)[0]


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **settings: Any
) -> Any:
    """The step's own function comes down through the model among the keywords."""
    return settings.pop("polystage_attend")(module, query, key, value, attention_mask, settings), None


class _LargeOnMeta(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.empty, torch.zeros) and args:
            shape = args[0] if isinstance(args[0], tuple | list) else args
            kwargs = (kwargs or {}) | {"device": "meta"} if math.prod(shape) >= _LARGE else kwargs
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def _weightless() -> Iterator[None]:
    """Parameters go to the meta device. Buffers keep their values, since no checkpoint has them."""
    thread = threading.current_thread()

    def emptied(_: nn.Module, __: str, parameter: nn.Parameter) -> Any:
        mine = threading.current_thread() is thread and not parameter.is_meta
        return nn.Parameter(parameter.to("meta"), requires_grad=False) if mine else None

    with nn.modules.module.register_module_parameter_registration_hook(emptied), _LargeOnMeta():
        yield
