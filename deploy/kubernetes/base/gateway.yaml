apiVersion: apps/v1
kind: Deployment
metadata:
  name: tandem-gateway
spec:
  replicas: 2
  # A gateway that was left from before an upgrade would start the old settings on the new RayCluster.
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/part-of: tandem
      app.kubernetes.io/component: gateway
  template:
    metadata:
      labels:
        app.kubernetes.io/part-of: tandem
        app.kubernetes.io/component: gateway
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 90 # TANDEM_DRAIN_DELAY, TANDEM_DRAIN_TIMEOUT and time to exit
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/part-of: tandem
              app.kubernetes.io/component: gateway
      containers:
        - name: gateway
          image: tandem
          # A Ray driver needs a raylet in its own pod. This one has no CPUs or GPUs, so no worker lands on it. The
          # gateway exits when it loses the raylet or the head, and the kubelet then starts both again.
          command: [/usr/bin/tini, --, /bin/bash, -ec]
          args:
            - |
              until ray health-check --address "$TANDEM_ADDRESS" 2>/dev/null; do
                echo "Waiting for Ray's head at $TANDEM_ADDRESS."
                sleep 2
              done
              ulimit -n hard
              ray start --address "$TANDEM_ADDRESS" --node-ip-address "$POD_IP" \
                --num-cpus 0 --num-gpus 0 --object-store-memory 500000000
              exec tandem serve
          env:
            - {name: TANDEM_CONFIG, value: /etc/tandem/settings/settings.yaml}
            - {name: TANDEM_ADDRESS, value: "tandem-head-svc:6379"}
            - {name: TANDEM_HOST, value: 0.0.0.0}
            - {name: TANDEM_DRAIN_DELAY, value: "5"} # for the pod to leave the Service
            - {name: TANDEM_DRAIN_TIMEOUT, value: "60"}
            - {name: RAY_AUTH_MODE, value: token}
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: tandem-secrets, key: auth_token}
            - name: TANDEM_API_KEY
              valueFrom:
                secretKeyRef: {name: tandem-secrets, key: api_key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: tandem-secrets, key: hf_token, optional: true}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "2", memory: 3Gi}
            limits: {memory: 3Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/tandem/settings, readOnly: true}
            - {name: models, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm}
          # /livez does not depend on the workers, so a slow model or a lost worker restarts no gateway.
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 3
      volumes:
        - name: settings
          configMap: {name: tandem-settings}
        - {name: models, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
