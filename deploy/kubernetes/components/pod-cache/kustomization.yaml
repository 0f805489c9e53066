# Changes nothing: the base gives each pod its own cache. Overlays that list this component keep working.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources: []
