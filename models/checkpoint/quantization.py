"""Reading ``quantization_config`` in config.json. A setting that is not understood is refused by name."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from polystage.models.config import Config

# Activations and the cache stay in the compute type, which is more precise than these tensors would make them.
UNUSED_SCALES = r"\.((input|output|activation|kv|[qkv]|prob)_(scale|zero_point)|input_scale_ub)$"

_PROJECTIONS, _ROUTED = r"_proj(_qkv|_z)?$", r"\.experts\.\d+\."
# Settings for activations, the cache, calibration and other servers' kernels. None changes a weight's value.
_INERT = re.compile(
    r"""activation_scheme | activation_scale_ub | kv_cache_\w+ | is_channel_wise | has_zero_point | scale_fmt
    | is_(moe_)?quantized | is_permuted | image_moe_quant_type | quantization_status | global_compression_ratio
    | (\w+_)?version | meta | provider | dataset | tokenizer | pad_token_id | batch_size | damp_\w+ | true_sequential
    | act_group_aware | sym | cache_block_outputs | block_name_to_quantize | module_name_preceding_first_block
    | model_(seqlen|name_or_path|file_base_name) | max_input_length | use_cuda_fp16 | \w*exllama\w* | backend
    | do_fuse | fuse_max_seq_len | modules_to_fuse | observer\w* | (scale|zp)_dtype | dequantize
    | iters | nsamples | seqlen | (minmax_)?lr | amp | enable_\w+_(tuning|input) | gradient_accumulate_steps
    | low_gpu_mem_usage | mse | weight_scale_method""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Quantization:
    format: str  # "fp8" or "int4"
    # The rows and columns that share a scale; 0 columns is all of them. FP8 may instead scale a row or a whole tensor.
    block: tuple[int, int] = (1, 0)
    # Patterns for the modules that are quantised and for the exceptions. Where tensors are known, they decide instead.
    modules: str = _PROJECTIONS
    exceptions: str = "^$"
    divides: bool = False  # FP8 codes are divided by their scales
    awq: bool = False
    zero_offset: int = 0  # GPTQ's first version stores each zero less one
    act_order: bool = False  # a group's columns are scattered

    def covers(self, module: str) -> bool:
        return bool(re.search(self.modules, module)) and not re.search(self.exceptions, module)


def read_quantization(config: Config) -> Quantization | None:
    section = config.section("quantization_config")
    if not section.values:
        return read_quantization(config.section("text_config")) if "text_config" in config else None
    key = section.spelling("quant_method", "method", "quantization")
    if key not in section:
        raise config.refuse("quantization_config", "names no quant_method")
    found = _METHODS[section.choice(key, *_METHODS)](section)
    _refuse_the_rest(section)
    return found


def _refuse_the_rest(section: Config) -> None:
    for key, value in section.values.items():
        if not value or _INERT.fullmatch(key):
            section.get(key)
    section.refuse_unread(everything=True)


def _pattern(section: Config, key: str, names: list[str]) -> str:
    """One pattern for a list of names of modules or of their parents. ``re:`` marks a regular expression."""
    parts = [f"^(?:{name[3:]})" if name.startswith("re:") else rf"(^|\.){re.escape(name)}(\.|$)" for name in names]
    try:
        return re.compile("|".join(parts) or "^$").pattern
    except re.error:
        raise section.refuse(key, "holds an invalid regular expression") from None


def _exceptions(section: Config) -> str:
    lists = {key: section.items(key, str) for key in ("modules_to_not_convert", "ignored_layers", "ignore")}
    return "|".join(_pattern(section, key, names) for key, names in (lists | {"dynamic": _dynamic(section)}).items())


def _dynamic(section: Config) -> list[str]:
    """The modules that GPTQModel's rules exclude. Its other rules may not change how a module is stored."""
    rules = section.section("dynamic")
    for overrides in (rules.section(rule) for rule in rules.values if not rule.startswith("-:")):
        for key, value in overrides.values.items():
            if value != section.values.get(key) and not _INERT.fullmatch(key):
                raise overrides.refuse(key, "polystage needs one setting for the whole model")
    return [f"re:{rule[2:]}" for rule in rules.values if rule.startswith("-:")]


def _modules(section: Config, usual: str = _PROJECTIONS) -> str:
    listed = [str(name) for names in section.items("modules_in_block_to_quantize", list) for name in names]
    modules = _pattern(section, "modules_in_block_to_quantize", listed) if listed else usual
    return modules + "|^lm_head$" * section.flag("lm_head")


def _block(section: Config, key: str) -> tuple[int, int]:
    sizes = section.items(key, int)
    if sizes and (len(sizes) != 2 or min(sizes) < 1):
        raise section.refuse(key, "must be two positive numbers")
    return (sizes[0], sizes[1]) if sizes else (1, 0)


def _fp8(section: Config, modules: str = _PROJECTIONS) -> Quantization:
    for key in ("fmt", "format", "checkpoint_format"):
        section.choice(key, "e4m3", "float8_e4m3fn", "float8_e4m3", "fp8")
    for key, value in {"bits": 8, "group_size": -1, "pack_dtype": "int32", "expert_dtype": "fp8"}.items():
        section.expect(key, value)
    section.choice("weight_scale_semantics", "inverse")  # GPTQModel's. Other writers' scales are factors
    block, divides = _block(section, "weight_block_size"), "weight_scale_semantics" in section
    return Quantization("fp8", block, _modules(section, modules), _exceptions(section), divides=divides)


def _paddle(section: Config) -> Quantization:
    kinds = {"dense_quant_type": rf"^(?!.*{_ROUTED}).*{_PROJECTIONS}", "moe_quant_type": _ROUTED}
    modules = [pattern for key, pattern in kinds.items() if key in section and section.choice(key, "block_wise_fp8")]
    return Quantization("fp8", (128, 128), "|".join(modules) or "^$")


def _compressed_tensors(section: Config) -> Quantization:
    groups, blocks, targets = section.section("config_groups"), set(), []
    for name in groups.values:
        group = groups.section(name)
        weights = group.section("weights")
        weights.choice("type", "float")
        weights.expect("num_bits", 8)
        weights.expect("symmetric", True)
        weights.choice("strategy", "tensor", "channel", "block")
        blocks.add(_block(weights, "block_structure"))
        _refuse_the_rest(weights)
        targets += [f"re:.*{_PROJECTIONS}" if each == "Linear" else each for each in group.items("targets", str)]
    if len(blocks) != 1:
        raise section.refuse("config_groups", "polystage needs one block size for the whole model")
    section.choice("format", "float-quantized", "naive-quantized")
    section.section("sparsity_config").choice("format", "dense")
    return Quantization("fp8", blocks.pop(), _pattern(section, "config_groups", targets), _exceptions(section))


def _groups_of_int4(section: Config) -> tuple[int, int]:
    section.expect(section.spelling("bits", "w_bit"), 4)
    section.choice("pack_dtype", "int32")
    key = section.spelling("group_size", "q_group_size")
    return 1, 0 if section.get(key) == -1 else section.count(key, 128)


def _gptq(section: Config) -> Quantization:
    block = _groups_of_int4(section)
    version = section.choice(section.spelling("checkpoint_format", "format"), "gptq", "gptq_v2")
    descending, static = section.flag("desc_act"), section.flag("static_groups")
    return Quantization(
        "int4",
        block,
        _modules(section),
        _exceptions(section),
        zero_offset=int(version == "gptq"),
        act_order=descending and not static and block[1] > 0,
    )


def _awq(section: Config) -> Quantization:
    block = _groups_of_int4(section)
    for key in ("version", "format", "checkpoint_format"):
        section.choice(key, "gemm", "GEMM")
    if section.get("backend") == "llm-awq":
        raise section.refuse("backend", "polystage reads only AutoAWQ's layout")
    section.flag("zero_point")  # symmetric weights have their zeros stored too
    return Quantization("int4", block, _modules(section), _exceptions(section), awq=True)


_METHODS: dict[str, Callable[[Config], Quantization]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "bsgemm-moe": lambda section: _fp8(section, _ROUTED),
    "mix_quant": _paddle,
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
}
