# The settings of `tandem serve` for ../two-models.yaml. Those at the top level are each model's defaults.

# Two hosts of 8 cores hold four workers of 4 threads. Three run, and the room for a fourth lets a model be replaced live.
device: cpu
threads: 4

models:
  chat:
    model: HuggingFaceTB/SmolLM2-1.7B-Instruct
    draft: HuggingFaceTB/SmolLM2-135M-Instruct
    workers: 2
  small:
    model: HuggingFaceTB/SmolLM2-135M-Instruct

# Clients need the key that the head makes in ~/tandem/api-key.
host: 0.0.0.0
