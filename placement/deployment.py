"""The deployment file: models, their flags, and what is pinned for each stage."""

import dataclasses
import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import yaml

from polystage.placement.options import COPIES, DEGREES, DRAFTS, FLAGS, PATHS, PER_STAGE, Options, flag
from polystage.placement.pin import Pin
from polystage.placement.yaml_file import Value
from polystage.platforms.errors import PolystageError

if TYPE_CHECKING:
    from polystage.placement.fleet import Fleet
    from polystage.placement.plan import Plan, StagePlan

FORMAT = 2
_SERVER_WIDE = ("simulate", "state_dir", "log_file", "api_server_count")


class ModelSpec(NamedTuple):
    model: str
    options: Options


def resolve(model: str, options: Options) -> list[ModelSpec]:
    """The models that a command's MODEL stands for, and their options. A flag that was given beats the file."""
    path, options = Path(model).expanduser(), _with_absolute_paths(options, Path.cwd())
    if path.suffix.lower() not in (".yaml", ".yml") or path.is_dir():
        return [ModelSpec(model, options)]
    version, models = Value.read(path).versioned(FORMAT, "models")
    return read_models(models, options, path.parent, version)


def read_models(models: Value, options: Options, folder: Path, version: int = FORMAT) -> list[ModelSpec]:
    """Paths in them count from ``folder``."""
    wanted: list[ModelSpec] = []
    for item in models.items():
        name, own = _read_model(item, options, folder, version)
        if any(each.options.served_model_name == own.served_model_name for each in wanted):
            raise item.refuse(f"two models are served as {own.served_model_name}. Give each a served_model_name.")
        if wanted and own.simulate != wanted[0].options.simulate:
            raise item.refuse("the models are on different fleets. Give --simulate as a flag.")
        wanted.append(ModelSpec(name, own))
    return wanted


def read_flags(keys: dict[str, Value]) -> Options:
    """As if they were given to a command."""
    return _with_absolute_paths(Options().with_flags(**_settings(keys)), Path.cwd())


def inherit(specs: list[ModelSpec], running: list["Plan"]) -> list[ModelSpec]:
    """For a change to a running server: the flags that it was given hold wherever the change says nothing."""
    first, inherited = running[0].options, []
    from_file = first.served_model_name and "served_model_name" not in first.explicit  # its flags were for every model
    for name, options in specs:
        own = (
            options.explicit | options.pin.lines.keys() | {key for pin in options.pins.values() for key in pin.settings}
        )
        own |= {"device", *DEGREES} if any(pin.places for pin in options.pins.values()) else set()
        same = [each for each in running if each.model == (options.served_model_name or name)]
        if not same and len(specs) == 1 and "served_model_name" not in own:
            same = [each for each in running if each.source == name and "served_model_name" in each.options.explicit]
        source = same[0].options if same else first if from_file else Options()
        own |= COPIES if own & COPIES and not source.enable_expert_parallel else set()
        own |= DRAFTS if own & DRAFTS else set()
        keys = source.explicit - own - (set() if same and same[0].source == name else {"served_model_name", "revision"})
        for key in (each for each in _SERVER_WIDE if each in own and getattr(options, each) != getattr(first, each)):
            raise PolystageError(
                f"{flag(key)} cannot change while a server runs. Leave it out, or start the server again."
            )
        options = dataclasses.replace(options, **{key: getattr(first, key) for key in _SERVER_WIDE})
        inherited.append(ModelSpec(name, options.with_flags(**{key: getattr(source, key) for key in keys})))
    return inherited


def _read_model(item: Value, options: Options, folder: Path, version: int) -> ModelSpec:
    keys = _migrated(item.mapping(["model"], [*FLAGS, "stages"]), version)
    name, stages = keys.pop("model").text(), keys.pop("stages", None)
    beside = folder / Path(name).expanduser()
    beating = options.explicit | (DRAFTS if options.explicit & DRAFTS else set())
    settings = options.respelled(_settings(keys)) | {key: getattr(options, key) for key in beating}
    settings["served_model_name"] = settings.get("served_model_name") or name
    pins = {stage: _pin(value, version) for stage, value in stages.mapping((), None).items()} if stages else {}
    origin = Pin(lines={key: value.line for key, value in keys.items() if key not in options.explicit})
    options = _with_absolute_paths(dataclasses.replace(options, **settings, pins=pins, pin=origin), folder.absolute())
    return ModelSpec(str(beside) if beside.is_dir() else name, options)


def _with_absolute_paths(options: Options, base: Path) -> Options:
    """With absolute folders and the template's own text, since the ingress may have another working folder."""
    given: dict[str, Any] = {key: getattr(options, key) for key in PATHS if getattr(options, key)}
    given = {key: str(base / Path(each).expanduser()) for key, each in given.items()}
    for key, each in given.items():
        if key not in ("state_dir", "log_file") and not Path(each).is_dir():
            raise PolystageError(f"{flag(key)} {each} is not a folder. Give one that exists.")
    if (config := options.speculative) and config.model and (base / Path(config.model).expanduser()).is_dir():
        drafter = {"model": str(base / Path(config.model).expanduser())}
        given["speculative_config"] = json.dumps(json.loads(options.speculative_config or "{}") | drafter)
    if (template := options.chat_template) and "{{" not in template:
        try:
            given["chat_template"] = (base / Path(template).expanduser()).read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", "it is not UTF-8")
            raise PolystageError(f"--chat-template {template} cannot be read: {cause}. Give a Jinja file.") from None
        if "{{" not in given["chat_template"]:
            raise PolystageError(f"--chat-template {template} prints no message. Give a Jinja file.")
    return dataclasses.replace(options, **given)


def _settings(keys: dict[str, Value]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in keys.items():
        settings[key] = value.seed() if key == "seed" else value.as_type(FLAGS[key].type)
        try:
            Options(**{key: settings[key]})
        except PolystageError as error:
            raise value.refuse(str(error).replace(flag(key), key)) from None
    return settings


def _migrated(keys: dict[str, Value], version: int) -> dict[str, Value]:
    """In version 1, ``data_parallel_size`` is the number of replicas even with expert parallelism."""
    if version > 1 or "replicas" in keys:
        return keys
    return {"replicas" if key == "data_parallel_size" else key: value for key, value in keys.items()}


def _pin(stage: Value, version: int) -> Pin:
    keys = _migrated(stage.mapping((), ["node", "cards", *PER_STAGE]), version)
    lines = {"": stage.line} | {key: value.line for key, value in keys.items()}
    node, cards = keys.pop("node", None), keys.pop("cards", None)
    settings, name = _settings(keys), node.text() if node else ""
    if cards is None:
        return Pin(settings, {name: ()} if node else {}, lines)
    if cards.is_mapping and node:
        raise node.refuse("cards already names its nodes. Remove node.")
    if settings.get("device") == "cpu":
        raise cards.refuse("a stage whose device is cpu has no cards. Remove one of the two.")
    places = {each: ids.ids() for each, ids in (cards.mapping((), None) if cards.is_mapping else {name: cards}).items()}
    count, ranks = sum(map(len, places.values())), math.prod(settings.get(key, 1) for key in DEGREES)
    if not count or (settings.keys() & DEGREES and count != ranks):
        raise cards.refuse(f"cards lists {count}, but the parallel sizes need {ranks}. Make them agree.")
    return Pin(settings, places, lines)


def deployment_text(plans: list["Plan"], fleet: "Fleet") -> str:
    return as_yaml({"version": FORMAT, "models": [described(plan, fleet) for plan in plans]})


def as_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def described(plan: "Plan", fleet: "Fleet") -> dict[str, Any]:
    """An item of ``models`` that pins all that the planner chose. The simulator's flag is left to the command."""
    options = plan.options
    flags = {key: getattr(options, key) for key, each in FLAGS.items() if getattr(options, key) != each.default}
    flags = {key: value for key, value in flags.items() if key not in (*PER_STAGE, "simulate")}
    context = {"max_model_len": plan.main.limits.max_model_len} if plan.main.kind == "token" else {}
    flags = {"served_model_name": plan.model} | context | flags
    stages = {
        stage.name: _stage(stage, options.for_stage(stage.name, stage is plan.main, stage is plan.prefill), fleet)
        for stage in plan.stages
    }
    return {"model": plan.source, **flags, "stages": stages}


def _stage(stage: "StagePlan", options: Options, fleet: "Fleet") -> dict[str, Any]:
    card, places = stage.ranks[0].card, dict.fromkeys(rank.node for rank in stage.ranks)
    keys: dict[str, Any] = {"device": card.name}
    # Nodes are named only where that is needed, so that the file carries over to a cluster that names them otherwise.
    alike = [node for node in fleet if card.host or any(each.card.name == card.name for each in node.cards)]
    if not card.host:
        cards = {node: tuple(_number(rank.device) for rank in stage.ranks if rank.node == node) for node in places}
        keys["cards"] = cards if len(alike) > 1 else cards.popitem()[1]
    elif len(places) == 1 < len(alike):
        keys["node"] = stage.ranks[0].node
    keys |= {"dtype": stage.dtype, "replicas": stage.replicas}
    parallel = stage.parallel
    if stage.kind == "token":
        keys |= {"data_parallel_size": parallel.data} if parallel.data > 1 else {}
        keys |= {"tensor_parallel_size": parallel.tensor, "pipeline_parallel_size": parallel.pipeline}
        keys |= {"enable_expert_parallel": parallel.expert_parallel, "max_num_seqs": stage.limits.max_num_seqs}
    elif stage.kind == "chunk":
        keys |= {"tensor_parallel_size": parallel.tensor, "sequence_parallel_size": parallel.sequence}
    if stage.weights not in ("expanded", "packed"):
        keys["quantization"] = stage.weights
    rest = (key for key in PER_STAGE if key not in {*keys, *DEGREES} and getattr(options, key) != FLAGS[key].default)
    return keys | {key: getattr(options, key) for key in rest}


def _number(card_id: str) -> int | str:
    return int(card_id) if card_id.isdigit() else card_id


class _Dumper(yaml.SafeDumper):
    """Writes a tuple on one line."""


_Dumper.add_representer(tuple, lambda dumper, ids: dumper.represent_sequence("tag:yaml.org,2002:seq", ids, True))
