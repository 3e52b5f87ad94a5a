"""The host memory that KV transfers take."""

from polystage.engine.kv_transfer import STAGING_BYTES
from polystage.models.registry import open_model
from polystage.placement.deployment import resolve
from polystage.placement.options import Options
from polystage.placement.planner import make_plan
from polystage.platforms.cards import GIB
from tests.support.disaggregation import deployment_file
from tests.support.plans import LLAMA_8B, config_only, hosts, plan_on


def test_a_plan_for_cpus_counts_it_up_to_the_size_of_the_cache(tmp_path):
    folder, fleet = config_only(tmp_path, LLAMA_8B | {"num_hidden_layers": 2}), hosts(4, 4, memory=64 * GIB)
    for sequences, staging in ((1, 4096 * 2 * 2 * 8 * 128 * 4), (16, STAGING_BYTES)):
        sizes = {"max_model_len": 4096, "max_num_seqs": sequences}
        ((name, options),) = resolve(str(deployment_file(tmp_path, str(folder), {}, {}, **sizes)), Options())
        plans = make_plan(name, open_model(name), fleet, options), plan_on(folder, fleet[:1], **sizes)
        split, alone = (each.main.ranks[0].activations for each in plans)
        assert split - alone == staging
