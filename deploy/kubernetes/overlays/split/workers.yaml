# A pod holds one stage: keep `cpu` equal to `threads` in settings.yaml, and the replicas to its workers times its stages.
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: "8", memory: 10Gi}
    limits: {cpu: "8", memory: 10Gi}
- {op: replace, path: /spec/workerGroupSpecs/0/replicas, value: 4}
- {op: replace, path: /spec/workerGroupSpecs/0/minReplicas, value: 4}
- {op: replace, path: /spec/workerGroupSpecs/0/maxReplicas, value: 8}
