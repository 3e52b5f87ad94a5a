"""Building one of transformers' language models with no weights in it, and with our attention in place of its own."""

import contextlib
import copy
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from polystage.models.checkpoint.source import Source
from polystage.platforms.errors import PolystageError

ATTENTION = "polystage"


@contextlib.contextmanager
def explained(source: Source) -> Iterator[None]:
    """Turn any exception from transformers' code into a short error."""
    try:
        yield
    except PolystageError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:300]
        raise unsupported(source, f"transformers' code for it fails ({type(error).__name__}: {cause})") from error


def unsupported(source: Source, why: str) -> PolystageError:
    values = source.json("config.json") or {}
    classes = ", ".join(map(str, values.get("architectures") or ["of this model"]))
    return PolystageError(
        f"The architecture {classes} (model_type {values.get('model_type')}) is not supported: {why}. "
        "Use a model of a type in docs/models.md."
    )


def read_config(source: Source) -> Any:
    """That of the text model alone."""
    import transformers

    values = source.json("config.json") or {}
    if values.get("model_type") not in transformers.CONFIG_MAPPING and not source.trusted:
        if values.get("auto_map"):
            raise PolystageError(f"{source.name} needs code of its own. Read it, and then add --trust-remote-code.")
        raise unsupported(source, f"transformers {transformers.__version__} does not know it")
    with explained(source):
        config = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=source.trusted)
        if source.overrides:
            config = type(config).from_dict(values)
        if config.is_encoder_decoder:
            raise unsupported(source, "it has an encoder")
        return config.get_text_config()


def build(config: Any, source: Source) -> Any:
    import transformers

    transformers.AttentionInterface.register(ATTENTION, _attention)
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    with _weightless():
        module = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="eager", dtype=torch.float32, trust_remote_code=source.trusted
        )
    module.tie_weights()
    module.config._attn_implementation = ATTENTION
    return module


class WithoutValues(TorchDispatchMode):
    """On the meta device, reading a tensor's value gives zero.

    Rotary layers ask whether a position is beyond their limit, which the context is cut to prevent.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype).item()
        return func(*args, **kwargs or {})


def _attention(module: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, mask: Any, **settings: Any) -> Any:
    """The step's own function comes down through the model among the keywords."""
    return settings.pop("polystage_attend")(module, queries, keys, values, mask, settings), None


@contextlib.contextmanager
def _weightless() -> Iterator[None]:
    """Parameters go to the meta device. Buffers keep their values, since no checkpoint has them."""
    thread = threading.current_thread()

    def emptied(_: nn.Module, __: str, parameter: nn.Parameter) -> Any:
        mine = threading.current_thread() is thread and not parameter.is_meta
        return nn.Parameter(parameter.to("meta"), requires_grad=False) if mine else None

    with nn.modules.module.register_module_parameter_registration_hook(emptied):
        yield
