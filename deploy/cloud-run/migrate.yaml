# Migrates the database. Let this job finish before you deploy a release's services.
apiVersion: run.googleapis.com/v1
kind: Job
metadata:
  name: projections-migrate
spec:
  template:
    metadata:
      annotations:
        run.googleapis.com/execution-environment: gen2
        run.googleapis.com/network-interfaces: '[{"network": "${NETWORK}", "subnetwork": "${SUBNET}"}]'
        run.googleapis.com/vpc-access-egress: private-ranges-only
    spec:
      taskCount: 1
      template:
        spec:
          serviceAccountName: projections-service@${PROJECT_ID}.iam.gserviceaccount.com
          maxRetries: 0  # The job also runs operators' commands, which must not be repeated automatically.
          timeoutSeconds: "3600"
          containers:
            - image: ${IMAGE}
              command: [projections]
              args: [migrate, --connect-wait, "180"]  # A new instance's route into the VPC can take over a minute.
              resources:
                limits: {cpu: "1", memory: 1Gi}
              env:
                - name: DATABASE_URL
                  valueFrom: {secretKeyRef: {name: projections-database-url, key: latest}}
                - name: REDIS_URL
                  valueFrom: {secretKeyRef: {name: projections-redis-url, key: latest}}
                - {name: PUBSUB_PROJECT_ID, value: "${PROJECT_ID}"}
                - {name: PUBSUB_SUBSCRIPTION, value: "${PUBSUB_SUBSCRIPTION}"}
                - {name: PUBSUB_ENDPOINT, value: "${PUBSUB_ENDPOINT}"}
                - {name: STUDY_TIMEZONE, value: "${STUDY_TIMEZONE}"}
                - {name: DAY_STARTS_AT, value: "${DAY_STARTS_AT}"}
                - {name: ERASE_INACTIVE_AFTER_DAYS, value: "${ERASE_INACTIVE_AFTER_DAYS}"}
                - {name: BQ_SYNC_ENABLED, value: "${BQ_SYNC_ENABLED}"}
                - {name: BQ_SYNC_PROJECT_ID, value: "${PROJECT_ID}"}
