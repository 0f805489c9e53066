# A pod holds one worker: keep `cpu` equal to `threads` in settings.yaml, and the replicas to its workers.
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
    limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/tolerations
  value:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
# Where GKE mounts the driver's libraries.
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/env/-
  value: {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64}
- {op: replace, path: /spec/workerGroupSpecs/0/replicas, value: 2}
- {op: replace, path: /spec/workerGroupSpecs/0/minReplicas, value: 2}
- {op: replace, path: /spec/workerGroupSpecs/0/maxReplicas, value: 4}
