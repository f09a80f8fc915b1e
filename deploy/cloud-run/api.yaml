# Serves health, metrics, the API, Pub/Sub's pushes and the console. Streams go to projections-streams.
apiVersion: serving.knative.dev/v1
kind: Service
metadata:
  name: projections-api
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
        autoscaling.knative.dev/maxScale: "2"
        run.googleapis.com/cpu-throttling: "false"
        run.googleapis.com/execution-environment: gen2
        run.googleapis.com/network-interfaces: '[{"network": "${NETWORK}", "subnetwork": "${SUBNET}"}]'
        run.googleapis.com/vpc-access-egress: private-ranges-only
    spec:
      serviceAccountName: projections-web@${PROJECT_ID}.iam.gserviceaccount.com
      containerConcurrency: 1000
      timeoutSeconds: 3600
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
            - {name: PUBSUB_PUSH_AUDIENCE, value: "${PUBSUB_PUSH_AUDIENCE}"}
            - {name: PUBSUB_PUSH_SERVICE_ACCOUNT, value: "${PUBSUB_PUSH_SERVICE_ACCOUNT}"}
            # A stream or a wait holds a request slot until it ends. These limits leave most slots for other requests.
            - {name: MAX_STREAMS, value: "0"}
            - {name: MAX_WAITS, value: "300"}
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
