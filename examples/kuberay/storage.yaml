# Run folders, checkpoints and models. Its storage class must let all pods write at once.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: openrlhf-storage
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 500Gi
