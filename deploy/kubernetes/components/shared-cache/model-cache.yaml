apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tandem-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
