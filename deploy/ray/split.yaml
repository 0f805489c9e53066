# One model, split over hosts of your own. Edit the addresses and the login here and the model in settings/split.yaml, list
# your plugins in deploy/plugins.txt, and run from the top of the checkout:
#
#   ray up deploy/ray/split.yaml
#
# Every host needs ssh, bash, rsync, curl and the same version of Python (3.11 or newer, with venv). Only the head's ports
# 50051 and 8000 are for clients: keep all others behind a firewall.
cluster_name: tandem

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11]

# Ray copies this key to the head, which logs in to the other hosts with it: make one for this cluster alone.
auth:
  ssh_user: tandem
  ssh_private_key: ~/.ssh/tandem

# Ray's ports run any code that they are sent. `ray up` makes a token and copies it to every host.
auth_mode: token

# Folders are named one by one because Ray reads all of a mounted folder, excluded or not, and .venv is large.
file_mounts:
  ~/tandem/settings.yaml: deploy/ray/settings/split.yaml
  ~/tandem/source/LICENSE: LICENSE
  ~/tandem/source/README.md: README.md
  ~/tandem/source/constraints.txt: constraints.txt
  ~/tandem/source/pyproject.toml: pyproject.toml
  ~/tandem/source/tandem: tandem
  ~/tandem/source/cluster: cluster
  ~/tandem/source/protos: protos
  ~/tandem/source/workers: workers
  ~/tandem/source/examples: examples
  ~/tandem/source/deploy: deploy
rsync_exclude: [__pycache__, "*.egg-info", build, .venv]

setup_commands:
  - ~/tandem/source/deploy/ray/node install

head_start_ray_commands:
  - ~/tandem/source/deploy/ray/node stop
  - >-
    ~/tandem/source/deploy/ray/node head
    ray start --head --port=6379 --include-dashboard=false --object-store-memory=1000000000
    --autoscaling-config=~/ray_bootstrap_config.yaml
  - ~/tandem/source/deploy/ray/node wait 1800

worker_start_ray_commands:
  - ~/tandem/source/deploy/ray/node stop
  - >-
    ~/tandem/source/deploy/ray/node worker
    ray start --address=$RAY_HEAD_IP:6379 --object-store-memory=1000000000
