# A pod holds one worker: keep `cpu` equal to `threads` in settings.yaml, and the replicas to its workers.
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: "8", memory: 16Gi}
    limits: {cpu: "8", memory: 16Gi}
- {op: replace, path: /spec/workerGroupSpecs/0/replicas, value: 2}
- {op: replace, path: /spec/workerGroupSpecs/0/minReplicas, value: 2}
- {op: replace, path: /spec/workerGroupSpecs/0/maxReplicas, value: 8}
