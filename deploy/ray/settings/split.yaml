# The settings of `tandem serve` for ../split.yaml.
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
draft: HuggingFaceTB/SmolLM2-135M-Instruct

# One stage on each host, the head included: `workers` times `pipeline_parallel_size` is the number of hosts.
# Keep `threads` at the cores of one host. With fewer, Ray may put two stages on one, which then needs the memory of both.
# On hosts with GPUs, set `device: cuda`, count GPUs instead of hosts, and remove `threads`.
device: cpu
pipeline_parallel_size: 2
workers: 1
threads: 8

# Clients need the key that the head makes in ~/tandem/api-key.
host: 0.0.0.0
