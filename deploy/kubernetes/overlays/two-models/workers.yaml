# A pod holds one worker of either model: keep `cpu` equal to `threads` in settings.yaml, and the replicas to the sum of
# their workers. A model that is being replaced runs twice, so maxReplicas counts the largest one twice.
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: "8", memory: 16Gi}
    limits: {cpu: "8", memory: 16Gi}
- {op: replace, path: /spec/workerGroupSpecs/0/replicas, value: 3}
- {op: replace, path: /spec/workerGroupSpecs/0/minReplicas, value: 3}
- {op: replace, path: /spec/workerGroupSpecs/0/maxReplicas, value: 10}
