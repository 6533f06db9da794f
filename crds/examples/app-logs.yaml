# The table app_logs with one stream. `kubectl apply -f` and `eddyline apply -f` both take this file.
apiVersion: eddyline.dev/v1alpha1
kind: Table
metadata:
  name: app-logs
spec:
  cluster: main
  columns:
    - {name: at, type: timestamp, nullable: false}
    - {name: level, type: string, default: info}
    - {name: message, type: string}
    - {name: extra, type: json}
  input: {unknownFields: keep, keepIn: extra, badRows: divert}
  clusterBy: [at]
---
apiVersion: eddyline.dev/v1alpha1
kind: Stream
metadata:
  name: checkout
spec:
  table: app-logs
  type: committed
  throughput: 20Mi
