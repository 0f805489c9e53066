# One Hugging Face cache for all pods, so that a new worker downloads nothing. Where no storage class offers
# ReadWriteMany, use components/pod-cache.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tandem-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
