apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

namespace: tandem

resources:
  - ../../base

components:
  # - ../../components/tls
  # - ../../components/shared-cache

# Built from deploy/Dockerfile, with your plugins in it.
images:
  - name: tandem
    newName: registry.example.com/tandem
    newTag: 0.2.0

configMapGenerator:
  - name: tandem-settings
    files: [settings.yaml]

patches:
  - path: workers.yaml
    target: {kind: RayCluster}
  # A worker needs all of its pods, so evictions may take only one of the four. Keep this at minReplicas less one.
  - patch: |-
      - {op: replace, path: /spec/minAvailable, value: 3}
    target: {kind: PodDisruptionBudget, name: tandem-worker}
