"""Each task's handler, by the name that models declare. A handler is imported only when a model needs it."""

import pkgutil
from typing import Any

from polystage.cluster.client.pipeline import Pipeline
from polystage.cluster.storage.provenance import fingerprint_of
from polystage.cluster.tasks.handler import Handler
from polystage.platforms.errors import PolystageError

HANDLERS = {
    "text": "polystage.cluster.tasks.generate.handler:GenerateHandler",
    "speech": "polystage.cluster.tasks.speech.handler:SpeechHandler",
    "video": "polystage.cluster.tasks.video.handler:VideoHandler",
}


def handler_class(task: str) -> type[Handler[Any]]:
    found: type[Handler[Any]] = pkgutil.resolve_name(HANDLERS[task])
    return found


def open_handler(pipeline: Pipeline) -> Handler[Any]:
    """It blocks. Torch is imported here, while the ranks start, and not before."""
    from polystage.models.registry import open_model
    from polystage.placement.update import files_fingerprint
    from polystage.platforms.cpu.mkl import warm_up_mkl

    warm_up_mkl()
    model = open_model(*pipeline.plan.origin)
    if files_fingerprint(model) != pipeline.info.files:  # its tokenizer might no longer be that of the ranks' weights
        raise PolystageError(
            f"{model.source.name} has changed since it was loaded. Restore it, or run polystage apply."
        )
    pipeline.fingerprint = fingerprint_of(model, pipeline.plan.options)
    return handler_class(model.task)(pipeline, model)
