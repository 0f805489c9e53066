# The settings of `tandem serve`.
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
draft: HuggingFaceTB/SmolLM2-135M-Instruct

# These go together with workers.yaml.
device: cpu
threads: 8
pipeline_parallel_size: 2
workers: 2
max_workers: 4
