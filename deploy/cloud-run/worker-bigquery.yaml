# Queues events for BigQuery and sends the queued rows. It idles unless BQ_SYNC_ENABLED is true.
apiVersion: serving.knative.dev/v1
kind: Service
metadata:
  name: projections-worker-bigquery
  annotations:
    run.googleapis.com/ingress: internal
spec:
  template:
    metadata:
      labels:
        deployed-at: "${DEPLOYED_AT}"  # Makes a new revision, which reads the secrets again.
      annotations:
        autoscaling.knative.dev/minScale: "1"
        autoscaling.knative.dev/maxScale: "1"
        run.googleapis.com/cpu-throttling: "false"
        run.googleapis.com/execution-environment: gen2
        run.googleapis.com/network-interfaces: '[{"network": "${NETWORK}", "subnetwork": "${SUBNET}"}]'
        run.googleapis.com/vpc-access-egress: private-ranges-only
    spec:
      serviceAccountName: projections-bigquery@${PROJECT_ID}.iam.gserviceaccount.com
      containers:
        - image: ${IMAGE}
          command: [projections]
          args: [probed, worker, -Q, "analytics,bigquery", -c, "2", --without-gossip, --without-mingle]
          ports: [{containerPort: 9092}]
          resources:
            limits: {cpu: "1", memory: 1Gi}
          env:
            - name: DATABASE_URL
              valueFrom: {secretKeyRef: {name: projections-database-url, key: latest}}
            - name: REDIS_URL
              valueFrom: {secretKeyRef: {name: projections-redis-url, key: latest}}
            - {name: BIND_HOST, value: "0.0.0.0"}
            - {name: PUBSUB_PROJECT_ID, value: "${PROJECT_ID}"}
            - {name: PUBSUB_SUBSCRIPTION, value: "${PUBSUB_SUBSCRIPTION}"}
            - {name: PUBSUB_ENDPOINT, value: "${PUBSUB_ENDPOINT}"}
            - {name: STUDY_TIMEZONE, value: "${STUDY_TIMEZONE}"}
            - {name: DAY_STARTS_AT, value: "${DAY_STARTS_AT}"}
            - {name: ERASE_INACTIVE_AFTER_DAYS, value: "${ERASE_INACTIVE_AFTER_DAYS}"}
            - {name: BQ_SYNC_ENABLED, value: "${BQ_SYNC_ENABLED}"}
            - {name: BQ_SYNC_PROJECT_ID, value: "${PROJECT_ID}"}
          startupProbe:
            httpGet: {path: /livez, port: 9092}
            periodSeconds: 5
            timeoutSeconds: 4
            failureThreshold: 48
          livenessProbe:
            httpGet: {path: /livez, port: 9092}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
