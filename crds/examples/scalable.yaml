# Stateless pods on PostgreSQL and a bucket.
apiVersion: eddyline.dev/v1alpha1
kind: EddylineCluster
metadata:
  name: logs
spec:
  catalog:
    secretRef: {name: postgres, key: url}
  store:
    url: s3://my-bucket/eddyline
    secretRef: {name: s3}
  tokens:
    - {name: shipper, rights: append, tables: [app_logs]}
  streamServers: {minReplicas: 2, maxReplicas: 10, throughputPerReplica: 50Mi}
  queryServers: {minReplicas: 0, maxReplicas: 10}
  compactionWorkers: {minReplicas: 0, maxReplicas: 8, backlogPerReplica: 1Gi}
  resources:
    requests: {cpu: "1", memory: 4Gi}
    limits: {memory: 4Gi}
  backup:
    schedule: "0 3 * * *"
    url: s3://my-backups/logs
    secretRef: {name: s3}
  settingsRollout: {strategy: Canary, duration: 5m, maxSlowdown: 1.5}
  settings:
    query_plan_max_limit_for_lazy_materialization: 1000
