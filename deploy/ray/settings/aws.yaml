# The settings of `tandem serve` for ../aws.yaml.
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
draft: HuggingFaceTB/SmolLM2-135M-Instruct

# One worker for each GPU. A worker that has no GPU to go to makes Ray start a node, up to the cluster's max_workers.
device: cuda
threads: 4
workers: 1
max_workers: 4

# Clients need the key that the head makes in ~/tandem/api-key, and a way through the security group.
host: 0.0.0.0
