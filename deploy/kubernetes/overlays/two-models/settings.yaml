# The settings of `tandem serve`. Those at the top level are each model's defaults.
# `threads` and the numbers of workers go together with workers.yaml.
device: cpu
threads: 8

models:
  chat:
    model: HuggingFaceTB/SmolLM2-1.7B-Instruct
    draft: HuggingFaceTB/SmolLM2-135M-Instruct
    workers: 2
    max_workers: 4
  small:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    workers: 1
    max_workers: 2
