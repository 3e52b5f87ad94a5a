"""The options of a deployment. The command line's flags and the Python API's keywords are these fields."""

import ipaddress
import json
import math
import re
from dataclasses import dataclass, field, fields, replace
from typing import Any

from polystage.models.speculative_config import SpeculativeConfig
from polystage.placement.load import Load
from polystage.placement.pin import Pin
from polystage.platforms.eplb_config import EplbConfig
from polystage.platforms.errors import PolystageError
from polystage.platforms.parallel_config import ParallelConfig

AXIS_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "sequence_parallel_size")
DEGREES = (*AXIS_SIZES, "replicas")  # their product is the number of ranks
# Without expert parallelism, data-parallel groups share nothing, so these two are the same setting.
COPIES = frozenset({"data_parallel_size", "replicas"})
DRAFTS = frozenset({"speculative_config", "max_draft_tokens"})  # so are these
# As flags these are about a model's main stage only. A deployment file can give any stage its own.
MAIN_ONLY = (
    *DEGREES,
    "enable_expert_parallel",
    "quantization",
    "max_num_seqs",
    "max_num_batched_tokens",
    "min_replicas",
)
PER_STAGE = ("device", "dtype", *MAIN_ONLY, "gpu_memory_utilization", "threads_per_rank")
PATHS = ("allowed_local_media_path", "voices_dir", "state_dir", "log_file")
LONGEST_SIDE = 8192  # of a video, in pixels
_ZERO_OR_MORE, _RANKS = (0, 1 << 17), (1, 1024)
_DTYPES = {"half": "float16", "float": "float32"} | {name: name for name in ("auto", "bfloat16", "float16", "float32")}
_CONVERSIONS = ("int8", "int4", "w8a16", "w8a8")
_KV_CACHE_DTYPES = {
    spelling: name
    for name, others in {
        "auto": "bfloat16 float16",
        "fp8": "fp8_e4m3 fp8_e5m2 fp8_inc fp8_ds_mla fp8_per_token_head",
        "int8": "int8_per_token_head",
    }.items()
    for spelling in (name, *others.split())
}


def _option(default: Any, text: str, bounds: tuple[int, int] = (1, 1 << 17)) -> Any:
    """``bounds`` are the least and the most of an option that is a whole number."""
    return field(default=default, metadata={"help": text, "bounds": bounds})


@dataclass(frozen=True)
class Options:
    revision: str | None = _option(None, "A branch, tag or commit of a hub model.")
    served_model_name: str | None = _option(None, "The name that clients ask for. Default: MODEL as given.")
    trust_remote_code: bool = _option(False, "Run code that comes with a model that has no other way to load.")
    chat_template: str | None = _option(None, "A Jinja file, or its text, to use in place of the model's own.")
    hf_overrides: str | None = _option(None, "JSON: keys that replace those in the model's config.json.")
    rope_scaling: str | None = _option(None, "JSON: a rope_scaling, such as YaRN's, in place of the model's own.")
    dtype: str = _option("auto", "The compute type: auto, bfloat16, float16 or float32.")
    quantization: str = _option(
        "auto", "auto, none and packed lose nothing; int8, int4, w8a16 and w8a8 convert at load."
    )
    kv_cache_dtype: str = _option("auto", "auto is the compute type; fp8 and int8 hold about twice the tokens.")
    max_model_len: int | None = _option(
        None, "The most tokens in a prompt and its answer. Default: all that fit.", (2, 1 << 30)
    )
    max_num_seqs: int | None = _option(None, "The most requests that run at once.")
    max_num_batched_tokens: int | None = _option(None, "The most tokens in one step; longer prompts take several.")
    enable_prefix_caching: bool = _option(True, "Reuse the KV cache of prompts that share a prefix.")
    enable_chunked_prefill: bool = _option(True, "Always on; accepted so that other servers' commands carry over.")
    enable_output_caching: bool = _option(True, "Always on: the prefix cache holds answers too.")
    seed: int | None = _option(
        None, "Gives repeatable seeds, in order of arrival, to requests that have none.", (0, 2**63 - 1)
    )
    speculative_config: str | None = _option(
        None, "JSON: speculative decoding's method (mtp, eagle3, draft_model, ngram), model and num_speculative_tokens."
    )
    max_draft_tokens: int | None = _option(
        None, "Short for the method ngram with so many tokens; 0 is off. Default: 5 on the CPU.", _ZERO_OR_MORE
    )
    enforce_eager: bool = _option(False, "Capture no graphs on cards. Decoding is slower, and starting is quicker.")
    tensor_parallel_size: int | None = _option(
        None, "Ranks that split each layer. Give no size, and all are chosen.", _RANKS
    )
    pipeline_parallel_size: int | None = _option(None, "Pipeline stages that the layers are divided into.", _RANKS)
    data_parallel_size: int | None = _option(
        None, "Attention groups that share experts, with --enable-expert-parallel. Otherwise, replicas.", _RANKS
    )
    replicas: int | None = _option(None, "Independent copies of the whole model.", _RANKS)
    min_replicas: int | None = _option(None, "Autoscale with the queue, from so many replicas to all that are planned.")
    min_prefill_tokens: int = _option(256, "With a prefill stage: the fewest uncached prompt tokens that go there.")
    scale_down_delay: int = _option(300, "Seconds that a replica must be unneeded before it is drained.")
    sequence_parallel_size: int | None = _option(None, "Ranks that split a video's tokens among them.", _RANKS)
    enable_expert_parallel: bool | None = _option(None, "Spread whole experts over tensor- and data-parallel ranks.")
    enable_eplb: bool = _option(False, "With expert parallelism: move experts and copy hot ones, to even out load.")
    eplb_config: str | None = _option(None, "JSON: its num_redundant_experts, window_size and step_interval.")
    all2all_backend: str = _option(
        "auto", "allgather_reducescatter keeps cards to that way of reaching experts. Any other value is auto."
    )
    device: str = _option("auto", "A platform or card to use, such as ascend, nvidia-t4 or cpu. Default: the largest.")
    gpu_memory_utilization: float | None = _option(None, "The share of each device to use. Default: all but a reserve.")
    simulate: str | None = _option(None, "Run on the CPU under the rules of this fleet, such as 2xascend-910b.")
    max_queued_requests: int = _option(
        1024, "Requests that may wait beyond those that run. Any more get a 429.", _ZERO_OR_MORE
    )
    api_server_count: int | None = _option(
        None, "Ingress replicas. Default: 2 on a cluster or on 16 cores, else 1.", (1, 32)
    )
    hang_timeout: int = _option(15, "Seconds of silence, at the least, after which a rank counts as stuck.")
    recovery_timeout: int = _option(600, "Seconds that a request waits for a failed model to come back.", _ZERO_OR_MORE)
    drain_timeout: int = _option(60, "Seconds that requests in flight are given to finish on SIGTERM.", _ZERO_OR_MORE)
    warm_spares: bool = _option(True, "Keep a standby process beside each rank, so that a restart is quick.")
    threads_per_rank: int | None = _option(None, "CPU threads for each rank. Default: its share of cores.", _RANKS)
    mm_processor_kwargs: str | None = _option(None, "JSON: the image processor's default settings.")
    allowed_media_networks: str | None = _option(None, "Private networks that URLs may lead to: 10.0.0.0/8,::1 or all.")
    allowed_local_media_path: str | None = _option(None, "A folder that file:// URLs may read from.")
    voices_dir: str | None = _option(None, "A folder of recordings with transcripts, each of which is a voice.")
    max_video_size: str = _option("832x480", "The largest video to plan for. Other shapes of no more area fit too.")
    state_dir: str | None = _option(None, "Where jobs and uploaded voices are kept. Default: ~/.local/state/polystage.")
    log_file: str | None = _option(None, "Where each request is logged. Default: the ingress's log among Ray's.")
    job_expiry_hours: float = _option(168.0, "How long a job and its result are kept once it has ended.")
    job_disk_gib: float = _option(20.0, "The most that jobs may keep in --state-dir.")

    # These are not flags.
    explicit: frozenset[str] = frozenset()  # the flags that were given, which beat a deployment file
    pins: dict[str, Pin] = field(default_factory=dict)  # by stage
    pin: Pin = field(default_factory=Pin)  # the one in force, after ``for_stage``
    load: Load = field(default_factory=Load)  # what layouts are ranked for

    def __post_init__(self) -> None:
        if self.dtype not in _DTYPES:
            raise PolystageError(f"--dtype {self.dtype} is unknown. Use auto, bfloat16, float16 or float32.")
        object.__setattr__(self, "dtype", _DTYPES[self.dtype])
        if self.kv_cache_dtype not in _KV_CACHE_DTYPES:
            raise PolystageError(f"--kv-cache-dtype {self.kv_cache_dtype} is unknown. Use auto, fp8 or int8.")
        object.__setattr__(self, "kv_cache_dtype", _KV_CACHE_DTYPES[self.kv_cache_dtype])
        if self.quantization not in ("auto", "none", "packed", *_CONVERSIONS):
            raise PolystageError(
                f"--quantization {self.quantization} is unknown. Use none, packed, int8, int4, w8a16 or w8a8, or auto, "
                "which reads a quantised checkpoint's format from its files."
            )
        if not self.enable_chunked_prefill:
            raise PolystageError("Chunked prefill is always on. Raise --max-num-batched-tokens to take longer chunks.")
        if not self.enable_output_caching:
            raise PolystageError(
                "Answers are cached along with prompts. Use --no-enable-prefix-caching to cache neither."
            )
        if self.gpu_memory_utilization is not None and not 0 < self.gpu_memory_utilization <= 1:
            raise PolystageError(
                f"--gpu-memory-utilization must be above 0 and at most 1, not {self.gpu_memory_utilization}."
            )
        for name in ("job_expiry_hours", "job_disk_gib"):
            if not 0 < getattr(self, name) < math.inf:
                raise PolystageError(f"{flag(name)} must be a number above 0, not {getattr(self, name)}.")
        for name in ("speculative_config", "eplb_config"):
            if isinstance(getattr(self, name), dict):  # from the Python API
                object.__setattr__(self, name, json.dumps(getattr(self, name), default=str))
        self.picture_settings(), self.media_networks(), self.video_size, self.config_overrides
        self.speculative, self.eplb_settings()
        for each in FLAGS.values():
            value, (least, most) = getattr(self, each.name), each.metadata["bounds"]
            counted = each.type in (int, int | None) and value is not None
            if counted and (type(value) is not int or not least <= value <= most):
                raise PolystageError(f"{flag(each.name)} must be a whole number from {least} to {most}, not {value!r}.")

    @property
    def sizes_given(self) -> bool:
        """Once one parallel size is given, the others are 1."""
        return any(getattr(self, name) for name in DEGREES)

    def parallel(self, experts: bool = False) -> tuple[ParallelConfig, int]:
        """The layout that was asked for and its replicas, for a stage with or without ``experts``."""
        tensor, pipeline, data, sequence, replicas = (getattr(self, name) or 1 for name in DEGREES)
        if experts and self.enable_expert_parallel and tensor * data > 1:
            return ParallelConfig(tensor, pipeline, data, sequence, expert_parallel=True, eplb=self.eplb), replicas
        return ParallelConfig(tensor, pipeline, 1, sequence), data * replicas

    @property
    def eplb(self) -> EplbConfig | None:
        return self.eplb_settings() if self.enable_eplb else None

    def eplb_settings(self) -> EplbConfig:
        return EplbConfig.parse(_json_object("eplb_config", self.eplb_config, '{"num_redundant_experts": 32}'))

    @property
    def online_quantization(self) -> str | None:
        """The format that weights are converted to as they load, if any."""
        return self.quantization if self.quantization in _CONVERSIONS else None

    @property
    def video_size(self) -> tuple[int, int]:
        if (size := read_size(str(self.max_video_size))) is None or max(size) > LONGEST_SIDE:
            raise PolystageError(
                f"--max-video-size must be a width and a height of up to {LONGEST_SIDE}, such as 832x480, "
                f"not {self.max_video_size}."
            )
        return size

    @property
    def config_overrides(self) -> str:
        """What is merged into config.json, as JSON that is the same however it was typed. Empty for nothing."""
        overrides = _json_object("hf_overrides", self.hf_overrides, '{"max_position_embeddings": 65536}')
        if scaling := _json_object("rope_scaling", self.rope_scaling, '{"rope_type": "yarn", "factor": 4}'):
            if overrides.keys() & {"rope_scaling", "rope_parameters"}:
                raise PolystageError("--rope-scaling and --hf-overrides both set the rotary scaling. Leave one out.")
            overrides["rope_scaling"] = scaling
        return json.dumps(overrides, sort_keys=True) if overrides else ""

    @property
    def speculative(self) -> SpeculativeConfig | None:
        """None leaves speculative decoding to the device's default."""
        if self.speculative_config is None:
            return None if self.max_draft_tokens is None else SpeculativeConfig("ngram", self.max_draft_tokens)
        if self.max_draft_tokens is not None:
            raise PolystageError("--speculative-config and --max-draft-tokens are both given. Leave one out.")
        example = '{"method": "mtp", "num_speculative_tokens": 2}'
        return SpeculativeConfig.parse(_json_object("speculative_config", self.speculative_config, example))

    @property
    def drafter(self) -> tuple[str, str | None, str | None] | None:
        """The method, model and revision of a drafter that has weights."""
        config = self.speculative
        return (config.method, config.model, config.revision) if config and config.method != "ngram" else None

    def with_flags(self, **flags: Any) -> "Options":
        """As if these were added to the command line."""
        return replace(self, **flags, explicit=self.explicit | flags.keys())

    def for_stage(self, name: str, main: bool, bulky: bool = False) -> "Options":
        """What applies to one stage. A flag that contradicts where the file puts it leaves that to the planner."""
        pin = self.pins.get(name, Pin())
        unasked: dict[str, Any] = {key: FLAGS[key].default for key in MAIN_ONLY if not main}
        if bulky:
            del unasked["quantization"]
        beaten = self.explicit - unasked.keys()
        pinned = self.respelled(pin.settings) if main else pin.settings
        settings = {key: value for key, value in pinned.items() if key not in beaten}
        moved = any(getattr(self, key) != pinned.get(key) for key in beaten & {"device", *DEGREES})
        lines = {key: line for key, line in (self.pin.lines | pin.lines).items() if key not in beaten}
        return replace(self, **unasked | settings, pin=Pin(settings, {} if moved else pin.places, lines))

    def respelled(self, settings: dict[str, Any]) -> dict[str, Any]:
        """A file's settings, with its number of replicas under the name of the flag that beats it, if one does."""
        flags, keys = self.explicit & COPIES, settings.keys() & COPIES
        spread = self.enable_expert_parallel
        if "enable_expert_parallel" not in self.explicit:
            spread = settings.get("enable_expert_parallel", spread)
        if spread or len(flags) != 1 or len(keys) != 1:
            return settings
        return {next(iter(flags)) if key in keys else key: value for key, value in settings.items()}

    def picture_settings(self) -> dict[str, Any]:
        return _json_object("mm_processor_kwargs", self.mm_processor_kwargs, '{"max_pixels": 1000000}')

    def media_networks(self) -> list[ipaddress.IPv4Network | ipaddress.IPv6Network]:
        given = "0.0.0.0/0,::/0" if self.allowed_media_networks == "all" else self.allowed_media_networks
        try:
            return [ipaddress.ip_network(each.strip(), strict=False) for each in given.split(",")] if given else []
        except ValueError:
            raise PolystageError(
                f"--allowed-media-networks must be all, or addresses and networks such as 10.0.0.0/8, not {given}."
            ) from None


FLAGS = {each.name: each for each in fields(Options) if each.metadata}


def parallel_flags(parallel: ParallelConfig, replicas: int) -> dict[str, Any]:
    """The options that ask for exactly this layout."""
    sizes = parallel.tensor, parallel.pipeline, parallel.data, parallel.sequence, replicas
    return dict(zip(DEGREES, sizes, strict=True)) | {"enable_expert_parallel": parallel.expert_parallel}


def _json_object(name: str, text: str | None, example: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text or "{}")
    except (ValueError, TypeError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        raise PolystageError(f"{flag(name)} must be a JSON object, such as {example}.")
    return parsed


def read_size(text: str) -> tuple[int, int] | None:
    match = re.fullmatch(r"\s*([1-9][0-9]{0,8})\s*[xX*\u00d7]\s*([1-9][0-9]{0,8})\s*", text)
    return (int(match[1]), int(match[2])) if match else None


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
