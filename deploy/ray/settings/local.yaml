# The settings of `tandem serve` for ../local.yaml.
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
draft: HuggingFaceTB/SmolLM2-135M-Instruct

# One worker on each host, the head included: set `workers` to the number of hosts and `threads` to the cores of one.
# On hosts with GPUs, set `device: cuda` and `workers` to the number of GPUs, and remove `threads`.
device: cpu
workers: 2
threads: 8

# Clients need the key that the head makes in ~/tandem/api-key.
host: 0.0.0.0
