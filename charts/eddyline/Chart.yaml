apiVersion: v2
name: eddyline
description: A streaming table store, with its operator, dashboards and alerts
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
keywords: [database, streaming, sql, parquet, operator]
