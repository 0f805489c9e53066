import json
import os
import subprocess

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from tandem.cluster.settings import Settings
from tests.deploy.image import context
from tests.deploy.tools import CHECKOUT, run, tool

every_file = pytest.mark.parametrize("name", ["local", "aws", "two-models", "split"])


def cluster_file(name):
    """With Ray's defaults filled in, as `ray up` does before it calls the provider."""
    return prepare_config(yaml.safe_load((CHECKOUT / f"deploy/ray/{name}.yaml").read_text()))


def settings(name):
    return Settings.load({}, CHECKOUT / cluster_file(name)["file_mounts"]["~/tandem/settings.yaml"])


@every_file
def test_the_file_passes_rays_own_schema(name):
    validate_config(cluster_file(name))


def test_the_schema_refuses_a_misspelt_key():
    with pytest.raises(Exception, match="max_worker"):
        validate_config(cluster_file("aws") | {"max_worker": 1})


@every_file
def test_ray_wants_a_token_and_none_of_its_open_defaults_is_left(name):
    config = cluster_file(name)
    assert config["auth_mode"] == "token"
    assert "--include-dashboard=false" in " ".join(config["head_start_ray_commands"])
    for default in ("dashboard-host", "ray-wheels", "pip install"):
        assert default not in json.dumps(config)


def test_no_aws_node_gets_the_security_group_or_the_image_that_ray_would_choose():
    for node_type in cluster_file("aws")["available_node_types"].values():
        assert node_type["node_config"]["SecurityGroupIds"] and node_type["node_config"]["ImageId"]


def test_an_aws_gpu_node_holds_one_worker_and_the_head_holds_none():
    config, wanted = cluster_file("aws"), settings("aws")
    head, gpu = config["available_node_types"]["head"], config["available_node_types"]["gpu"]
    assert head["resources"] == {"CPU": 0}
    assert wanted.device == "cuda" and gpu["resources"]["GPU"] == wanted.worker_gpus
    assert gpu["resources"]["CPU"] >= wanted.threads
    assert (gpu["min_workers"], gpu["max_workers"]) == (wanted.workers, wanted.max_workers)
    assert config["max_workers"] == wanted.max_workers


def test_the_local_settings_ask_for_one_worker_on_each_host():
    assert settings("local").workers == 1 + len(cluster_file("local")["provider"]["worker_ips"])


@pytest.mark.parametrize("name", ["two-models", "split"])
def test_the_file_differs_from_the_local_cluster_only_in_its_settings(name):
    local, other = cluster_file("local"), cluster_file(name)
    other["file_mounts"]["~/tandem/settings.yaml"] = local["file_mounts"]["~/tandem/settings.yaml"]
    assert other == local


def test_the_split_settings_ask_for_one_stage_on_each_host():
    split, local = settings("split"), settings("local")
    assert split.pipeline_parallel_size > 1
    assert (split.workers * split.pipeline_parallel_size, split.threads) == (local.workers, local.threads)


def test_two_models_leave_room_to_replace_either():
    models = settings("two-models").served()
    cores = settings("local").workers * settings("local").threads
    spare = cores - sum(model.threads * (model.workers or 1) for model in models.values())
    assert len(models) == 2 and all(model.threads <= spare for model in models.values())


@every_file
def test_every_node_installs_from_all_that_the_image_is_built_from(name):
    config = cluster_file(name)
    assert all((CHECKOUT / path).exists() for path in config["file_mounts"].values())
    for path in context():
        top = path.partition("/")[0]
        assert config["file_mounts"][f"~/tandem/source/{top}"] == top
    for role in ("head", "worker"):
        assert any("deploy/ray/node install" in command for command in config[f"{role}_setup_commands"])


def test_every_folder_of_the_package_is_copied_to_the_nodes():
    linked = {path.resolve().name for path in (CHECKOUT / "tandem").iterdir() if path.is_symlink()}
    assert {"workers"} < linked < set(context())


def test_every_listed_plugin_folder_is_copied_to_the_nodes():
    for line in (CHECKOUT / "deploy/plugins.txt").read_text().splitlines():
        if line.startswith("."):
            assert (CHECKOUT / line).exists() and any(line.startswith(f"./{path}/") for path in context())


def test_the_scripts_pass_shellcheck():
    scripts = ["deploy/install", "deploy/ray/node", "deploy/ray/environment", "tests/deploy/install-tools"]
    run(tool("shellcheck"), *scripts, cwd=CHECKOUT)


def test_the_installer_refuses_an_old_python_by_name(tmp_path):
    env = {"PATH": "/usr/bin:/bin", "PYTHON": "false"}
    done = subprocess.run([CHECKOUT / "deploy/install", tmp_path / "venv"], env=env, capture_output=True, text=True)
    assert done.returncode == 1 and "false is not Python 3.11 or newer" in done.stderr
    assert not (tmp_path / "venv").exists()


def test_only_torch_comes_from_pytorchs_index(tmp_path):
    (tmp_path / "bin").mkdir()
    for name, script in (("pip", f'echo "$@" >> {tmp_path}/calls'), ("python", "")):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    env = os.environ | {"TORCH_INDEX_URL": "https://wheels.example/cpu"}
    subprocess.run([CHECKOUT / "deploy/install", tmp_path], env=env, check=True)
    [call] = [line for line in (tmp_path / "calls").read_text().splitlines() if "wheels.example" in line]
    assert call.startswith("install --no-deps --index-url https://wheels.example/cpu torch==") and call.count(" ") == 4
