# One Hugging Face cache for all pods, so that a new worker downloads nothing. Few default storage classes offer
# ReadWriteMany: name one that does as storageClassName in model-cache.yaml.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources:
  - model-cache.yaml

patches:
  - target: {kind: Deployment, name: tandem-gateway}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: tandem-gateway}
      spec:
        template:
          spec:
            volumes:
              - {name: models, emptyDir: null, persistentVolumeClaim: {claimName: tandem-models}}
  - target: {kind: RayCluster}
    patch: |
      - {op: test, path: /spec/workerGroupSpecs/0/template/spec/volumes/1/name, value: models}
      - op: replace
        path: /spec/workerGroupSpecs/0/template/spec/volumes/1
        value: {name: models, persistentVolumeClaim: {claimName: tandem-models}}
