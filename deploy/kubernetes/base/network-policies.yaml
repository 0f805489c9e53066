# Policies add up. This one closes Tandem's pods to all but each other and DNS; the rest open what each role needs.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tandem-private
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: tandem}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: tandem}
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: tandem}
    # To any address, because a node-local DNS cache is not a pod.
    - ports:
        - {protocol: UDP, port: 53}
        - {protocol: TCP, port: 53}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tandem-clients
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/part-of: tandem
      app.kubernetes.io/component: gateway
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {protocol: TCP, port: 50051}
        - {protocol: TCP, port: 8000}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tandem-model-hub
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: tandem}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [gateway, worker]}
  policyTypes: [Egress]
  egress:
    # Public addresses only. Add your own, if models come from a mirror or through a proxy.
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
      ports:
        - {protocol: TCP, port: 443}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tandem-autoscaler
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/part-of: tandem
      app.kubernetes.io/component: head
  policyTypes: [Egress]
  egress:
    # The Kubernetes API server, whose address and port differ from cluster to cluster.
    - ports:
        - {protocol: TCP, port: 443}
        - {protocol: TCP, port: 6443}
        - {protocol: TCP, port: 8443}
