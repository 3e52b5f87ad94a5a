"""The chart, through real Helm and against KubeRay's own schemas."""

import functools
from pathlib import Path

import jsonschema
import pytest
import yaml

from polystage.actors.ray_env.runtime import job_environment
from polystage.placement.deployment import read_models
from polystage.placement.options import Options
from polystage.placement.yaml_file import Value
from polystage.platforms.parallel_config import ParallelConfig
from tests.support.charts import DEPLOY, helm, render
from tests.support.plans import LLAMA_70B, SHARED, command, config_only, real_config

EXAMPLES = sorted((DEPLOY / "examples").glob("*.yaml"))
EVERYTHING = ["redis.address=r:1", "redis.secret=r", "secrets.rayToken=t", "secrets.hubToken=h", "secrets.apiKey=k"]
EVERYTHING += ["imagePullSecrets={p}", "allowedOrigins={*}", "env.A=1", "head.nodeSelector.a=b"]


def strict(schema):
    """As the API server reads it when told to refuse unknown fields."""
    if "properties" in schema and not schema.get("x-kubernetes-preserve-unknown-fields"):
        schema.setdefault("additionalProperties", False)
    for each in *schema.get("properties", {}).values(), schema.get("items"), schema.get("additionalProperties"):
        if isinstance(each, dict):
            strict(each)
    return schema


@functools.cache
def validator(kind):
    path = SHARED.with_name("kuberay-crds") / f"ray.io_{kind.lower()}s.yaml"
    if not path.exists():
        pytest.skip("needs KubeRay's CRDs, which are not part of this repository")
    versions = yaml.load(path.read_text(), yaml.CSafeLoader)["spec"]["versions"]
    return jsonschema.Draft7Validator(
        strict(next(v for v in versions if v["name"] == "v1")["schema"]["openAPIV3Schema"])
    )


def arguments(objects):
    return yaml.safe_load(objects["RayService"]["spec"]["serveConfigV2"])["applications"][0]["args"]


def groups(objects):
    return {each["groupName"]: each for each in objects["RayService"]["spec"]["rayClusterConfig"]["workerGroupSpecs"]}


def container(group):
    return group["template"]["spec"]["containers"][0]


@pytest.mark.parametrize("settings", [[], EVERYTHING], ids=["plain", "everything"])
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda each: each.stem)
def test_every_example_is_valid_for_kuberay_and_for_polystage(example, settings):
    objects = render(example, *settings)
    if "RayJob" in objects:
        made, cluster = objects["RayJob"], objects["RayJob"]["spec"]["rayClusterSpec"]
        models = yaml.safe_load(objects["ConfigMap"]["data"]["deployment.yaml"])["models"]
    else:
        made, cluster = objects["RayService"], objects["RayService"]["spec"]["rayClusterConfig"]
        models = arguments(objects)["models"]
    wanted = read_models(Value.of(models, "models"), Options(), Path.cwd())
    assert [each.model for each in wanted] == [each["model"] for each in yaml.safe_load(example.read_text())["models"]]
    assert cluster["authOptions"]["mode"] == "token"
    for group in cluster["headGroupSpec"], *cluster["workerGroupSpecs"]:
        volumes = [each["name"] for each in group["template"]["spec"]["volumes"]]
        assert [each["name"] for each in container(group)["volumeMounts"]] == volumes
    validator(made["kind"]).validate(made)
    container(cluster["headGroupSpec"])["livenessProbe"]["period"] = 5
    assert not validator(made["kind"]).is_valid(made)


@pytest.mark.parametrize("example", [each for each in EXAMPLES if "cpu" not in each.stem], ids=lambda each: each.stem)
def test_every_example_fits_the_cards_that_it_asks_for(example, tmp_path):
    values = yaml.safe_load(example.read_text())
    models = [each | {"model": str(real_config(each["model"].split("/")[1]))} for each in values["models"]]
    nodes = [
        {"card": each["card"], "cards": each["cards"], "count": each["replicas"], "memory": f"{each['memoryGiB']} GiB"}
        for each in values["workers"].values()
    ]
    (tmp_path / "models.yaml").write_text(yaml.safe_dump({"version": 2, "models": models}))
    (tmp_path / "fleet.yaml").write_text(yaml.safe_dump({"version": 1, "nodes": nodes}))
    code, said = command(tmp_path / "models.yaml", "--fleet", tmp_path / "fleet.yaml")
    assert code == 0, said


def test_a_plan_becomes_worker_groups_whose_cards_both_kubernetes_and_ray_know_of(tmp_path):
    flags = ["--fleet", "24xascend-910b", "-tp", 8, "-pp", 2, "--helm-values", tmp_path / "values.yaml"]
    model = config_only(tmp_path, LLAMA_70B | {"max_position_embeddings": 1 << 20})
    assert command(model, *flags, "--max-model-len", 1 << 20, "--max-num-seqs", 1)[0] == 0
    objects = render(tmp_path / "values.yaml")
    (group,) = groups(objects).values()
    assert (group["replicas"], group["resources"], arguments(objects)["nodes"]) == (2, {"NPU": "8"}, 2)
    assert container(group)["resources"]["limits"]["huawei.com/Ascend910"] == "8"
    assert "/etc/hccn.conf" in [each["mountPath"] for each in container(group)["volumeMounts"]]
    ((_, options),) = read_models(Value.of(arguments(objects)["models"], "models"), Options(), Path.cwd())
    assert options.max_model_len == 1 << 20
    assert options.for_stage("language", True).parallel() == (
        ParallelConfig(8, 2),
        1,
    )


def test_with_redis_the_ingress_and_its_state_leave_the_head():
    objects = render(DEPLOY / "examples/mixed-fleet.yaml")
    every = {"head": objects["RayService"]["spec"]["rayClusterConfig"]["headGroupSpec"]} | groups(objects)
    chosen = [
        name for name, each in every.items() if arguments(objects)["ingress_labels"].items() <= each["labels"].items()
    ]
    assert chosen == ["ingress"] == [name for name, each in every.items() if "'/state'" in str(each)]
    assert chosen == [name for name, each in every.items() if "POLYSTAGE_API_KEY" in str(each)]


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("workers.cpu.vendor=intel", "Use ascend, cpu, kunlun, nvidia"),
        ("workers.cpu.cards=1", "needs a vendor that has them"),
        ("workers.cpu.replica=1", "replica"),
        ("batch.input=/a;b", "batch/input"),
        ("batch.input=/a", "Give batch.output"),
    ],
)
def test_a_mistake_in_the_values_is_named(setting, words):
    done = helm(DEPLOY / "examples/cpu.yaml", setting)
    assert done.returncode and words in done.stderr


def test_a_service_has_a_key_unless_told_to_have_none():
    guarded, keyless = (render(DEPLOY / "examples/cpu.yaml", *settings) for settings in ([], ["noApiKey=true"]))
    assert "Secret" in guarded and "POLYSTAGE_API_KEY" in str(guarded) and "no_api_key" not in str(guarded)
    assert "Secret" not in keyless and "POLYSTAGE_API_KEY" not in str(keyless)
    assert yaml.safe_load(keyless["RayService"]["spec"]["serveConfigV2"])["applications"][0]["args"]["no_api_key"]


def test_the_pods_set_up_serves_proxy_as_a_launcher_does():
    pod = render(DEPLOY / "examples/cpu.yaml")["RayService"]["spec"]["rayClusterConfig"]["headGroupSpec"]["template"]
    given = {each["name"]: each.get("value") for each in pod["spec"]["containers"][0]["env"]}
    not_the_proxys = {"RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD", "RAY_SERVE_CONTROL_LOOP_INTERVAL_S"}
    assert {name for name, _ in job_environment().items() - given.items()} == not_the_proxys


def test_a_batchs_submitter_can_start_wherever_the_head_can():
    settings = "imagePullSecrets={p}", "head.nodeSelector.a=b", "head.tolerations[0].key=t", "head.image=private/cpu"
    job = render(DEPLOY / "examples/cpu-batch.yaml", *settings)["RayJob"]["spec"]
    wanted = {"imagePullSecrets": [{"name": "p"}], "nodeSelector": {"a": "b"}, "tolerations": [{"key": "t"}]}
    for pod in job["submitterPodTemplate"]["spec"], job["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]:
        assert {name: pod[name] for name in wanted} == wanted
        assert pod["containers"][0]["image"] == "private/cpu"


def test_triton_keeps_its_compiled_kernels_on_the_cache_volume(monkeypatch):
    knobs = pytest.importorskip("triton.knobs")
    (group,) = groups(render(DEPLOY / "examples/spark-t4.yaml")).values()
    for each in container(group)["env"]:
        monkeypatch.setenv(each["name"], each.get("value", ""))
    (mount,) = (each["mountPath"] for each in container(group)["volumeMounts"] if each["name"] == "cache")
    assert Path(knobs.cache.dir).is_relative_to(mount)
