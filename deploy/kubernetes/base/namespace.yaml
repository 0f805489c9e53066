# An overlay's `namespace` renames this one.
apiVersion: v1
kind: Namespace
metadata:
  name: tandem
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
