# Tandem on AWS: a head without a GPU, and GPU nodes that come and go with the queue. Fill in the image and the security
# group here (docs/deployment.md has the commands) and the model in settings/aws.yaml, list your plugins in
# deploy/plugins.txt, and run from the top of the checkout:
#
#   ray up deploy/ray/aws.yaml
cluster_name: tandem
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  # A stopped node would keep its disk, which is still billed.
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

# Ray's ports run any code that they are sent. `ray up` makes a token and copies it to every node.
auth_mode: token

head_node_type: head
available_node_types:
  head:
    # It runs the gateway and the router, and no model.
    resources: {CPU: 0}
    node_config:
      InstanceType: m7i.xlarge
      <<: &machine
        # The Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04) of your region.
        ImageId: ami-REPLACE
        # A group of your own, because the one that Ray would make opens SSH to the world.
        SecurityGroupIds: [sg-REPLACE]
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}
  gpu:
    min_workers: 1
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6.2xlarge # one NVIDIA L4 with 24 GB
      <<: *machine

# Folders are named one by one because Ray reads all of a mounted folder, excluded or not, and .venv is large.
file_mounts:
  ~/tandem/settings.yaml: deploy/ray/settings/aws.yaml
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

# These replace Ray's defaults for AWS, which install its nightly build and open its dashboard on every interface.
setup_commands:
  - sudo cloud-init status --wait || true
  - sudo apt-get -o DPkg::Lock::Timeout=600 update
  - sudo apt-get -o DPkg::Lock::Timeout=600 install --yes gcc python3-dev python3-venv
  - ~/tandem/source/deploy/ray/node install 'boto3>=1.35,<2'
head_setup_commands: []

head_start_ray_commands:
  - ~/tandem/source/deploy/ray/node stop
  - >-
    ~/tandem/source/deploy/ray/node head
    ray start --head --port=6379 --include-dashboard=false --object-store-memory=1000000000 --num-cpus=0
    --autoscaling-config=~/ray_bootstrap_config.yaml
  - ~/tandem/source/deploy/ray/node wait 2400

worker_start_ray_commands:
  - ~/tandem/source/deploy/ray/node stop
  - >-
    ~/tandem/source/deploy/ray/node worker
    ray start --address=$RAY_HEAD_IP:6379 --object-store-memory=1000000000
