apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tandem-gateway
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/part-of: tandem
      app.kubernetes.io/component: gateway
---
# A RayCluster has no scale subresource, so a budget for its pods can only be a whole minAvailable.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tandem-worker
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/part-of: tandem
      app.kubernetes.io/component: worker
---
# Losing the head ends every stream, so draining its machine waits until you delete the pod yourself.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tandem-head
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/part-of: tandem
      app.kubernetes.io/component: head
