# TLS on both of the gateway's ports, from the kubernetes.io/tls Secret tandem-tls.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

patches:
  - path: gateway.yaml
  - target: {kind: Service, name: tandem}
    patch: |
      - {op: remove, path: /spec/ports/0/appProtocol}
      - {op: replace, path: /spec/ports/1/appProtocol, value: https}
