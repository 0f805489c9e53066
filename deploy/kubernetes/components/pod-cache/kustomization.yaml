# For clusters without ReadWriteMany storage: each pod downloads the models to its own machine's disk.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

patches:
  - patch: |
      $patch: delete
      apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: tandem-models}
  - target: {kind: Deployment, name: tandem-gateway}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: tandem-gateway}
      spec:
        template:
          spec:
            volumes:
              - {name: models, persistentVolumeClaim: null, emptyDir: {}}
  - target: {kind: RayCluster}
    patch: |
      - {op: test, path: /spec/workerGroupSpecs/0/template/spec/volumes/1/name, value: models}
      - {op: replace, path: /spec/workerGroupSpecs/0/template/spec/volumes/1, value: {name: models, emptyDir: {}}}
