# Not for use alone: an overlay adds the settings, and gives the workers their resources.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - namespace.yaml
  - raycluster.yaml
  - gateway.yaml
  - service.yaml
  - disruption-budgets.yaml
  - network-policies.yaml

configurations:
  - name-references.yaml
