# One pod that keeps everything on a volume.
apiVersion: eddyline.dev/v1alpha1
kind: EddylineCluster
metadata:
  name: main
spec:
  volume:
    size: 20Gi
