# Serves /api/live and /api/live/ws, so that streams use none of the API's request slots.
apiVersion: serving.knative.dev/v1
kind: Service
metadata:
  name: projections-streams
  annotations:
    run.googleapis.com/ingress: ${INGRESS}
    run.googleapis.com/invoker-iam-disabled: "${INVOKER_IAM_DISABLED}"
spec:
  template:
    metadata:
      labels:
        deployed-at: "${DEPLOYED_AT}"  # Makes a new revision, which reads the secrets again.
      annotations:
        autoscaling.knative.dev/minScale: "1"
        autoscaling.knative.dev/maxScale: "3"
        run.googleapis.com/cpu-throttling: "false"
        run.googleapis.com/execution-environment: gen2
        run.googleapis.com/network-interfaces: '[{"network": "${NETWORK}", "subnetwork": "${SUBNET}"}]'
        run.googleapis.com/vpc-access-egress: private-ranges-only
    spec:
      serviceAccountName: projections-web@${PROJECT_ID}.iam.gserviceaccount.com
      containerConcurrency: 1000
      timeoutSeconds: 3600  # Cloud Run's maximum. Clients then reconnect and resume.
      containers:
        - image: ${IMAGE}
          command: [projections]
          args: [serve]
          ports: [{containerPort: 9092}]
          resources:
            limits: {cpu: "2", memory: 1Gi}
          env:
            - name: DATABASE_URL
              valueFrom: {secretKeyRef: {name: projections-database-url, key: latest}}
            - name: REDIS_URL
              valueFrom: {secretKeyRef: {name: projections-redis-url, key: latest}}
            - name: API_TOKEN
              valueFrom: {secretKeyRef: {name: projections-api-token, key: latest}}
            - name: TOKEN_SECRETS
              valueFrom: {secretKeyRef: {name: projections-token-secrets, key: latest}}
            - {name: TOKEN_AUDIENCE, value: "${TOKEN_AUDIENCE}"}
            - {name: CORS_ORIGINS, value: "${CORS_ORIGINS}"}
            # Below containerConcurrency, so that operators can still connect and refused clients are told why.
            - {name: MAX_STREAMS, value: "750"}
            - {name: DATABASE_MAX_CONNECTIONS, value: "8"}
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
