"""A model's plan, with what tells it from another version of the same model when a deployment is updated."""

from dataclasses import dataclass, field
from typing import Any

from polystage.placement.plan import Plan, StagePlan

# The options that no rank depends on, so that changing one restarts none.
FRONTEND_OPTIONS = (
    *(
        "chat_template",
        "seed",
        "max_queued_requests",
        "recovery_timeout",
        "drain_timeout",
        "scale_down_delay",
        "min_prefill_tokens",
        "api_server_count",
    ),
    *("allowed_media_networks", "allowed_local_media_path", "voices_dir"),
    *("state_dir", "log_file", "job_expiry_hours", "job_disk_gib"),
)


@dataclass
class ModelVersion:
    """Two are equal if they were asked for alike. Their plans may differ, since free memory does."""

    plan: Plan = field(compare=False)
    files: str  # the fingerprint of its weights, configs and tokenizer
    ranks: list[Any]  # all that its ranks depend on
    frontend: list[Any]  # the values of the other options
    replicas: list[StagePlan] = field(default_factory=list, compare=False)  # where they are, if it keeps running ones
    long_rotary: bool = False

    @property
    def keys(self) -> dict[str, str]:
        """By stage. Replicas with the same key can take over each other's work.

        Any with the same files and rotary frequencies can continue an answer. A job's result must also be the same as
        it would have been.
        """
        options, keys = self.plan.options, {}
        for stage in self.plan.stages:
            alike = (stage.dtype, stage.weights, stage.tile, stage.limits.max_model_len, options.video_size)
            settings = self.long_rotary if stage.kind == "token" else alike
            keys[stage.name] = repr((self.plan.model, stage.name, self.files, settings))
        return keys
