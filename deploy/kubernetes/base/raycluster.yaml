apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: tandem
spec:
  rayVersion: 2.61.0 # the image's, from constraints.txt
  # Ray's ports run any code that they are sent.
  authOptions:
    mode: token
    secretName: tandem-secrets
  # Without this, KubeRay would leave the old pods running after a change of image or settings.
  upgradeStrategy:
    type: Recreate

  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 60
    resources:
      requests: {cpu: 250m, memory: 512Mi}
      limits: {memory: 512Mi}
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
    volumeMounts:
      - {name: tmp, mountPath: /tmp}

  # The head runs the router, and no model.
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
      object-store-memory: "500000000"
      include-dashboard: "false"
      dashboard-host: 127.0.0.1
    template:
      metadata:
        labels:
          app.kubernetes.io/part-of: tandem
          app.kubernetes.io/component: head
        annotations:
          tandem-settings: tandem-settings # see name-references.yaml
          cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
      spec:
        enableServiceLinks: false
        terminationGracePeriodSeconds: 45 # Ray drains a node for up to 30 s
        securityContext:
          runAsNonRoot: true
          runAsUser: 10001
          runAsGroup: 10001
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: head
            image: tandem
            ports:
              - {name: gcs-server, containerPort: 6379}
            resources:
              requests: {cpu: "2", memory: 4Gi}
              limits: {memory: 4Gi}
            securityContext:
              allowPrivilegeEscalation: false
              readOnlyRootFilesystem: true
              capabilities: {drop: [ALL]}
            volumeMounts:
              - {name: tmp, mountPath: /tmp}
            # KubeRay adds the liveness and readiness probes, on this same route.
            startupProbe:
              httpGet: {path: /api/healthz, port: 52365}
              periodSeconds: 2
              timeoutSeconds: 2
              failureThreshold: 90
        volumes:
          - {name: tmp, emptyDir: {}}

  # One pod for each of Tandem's workers. One that has no pod to go to makes the autoscaler add one.
  workerGroupSpecs:
    - groupName: workers
      replicas: 2
      minReplicas: 2
      maxReplicas: 8
      rayStartParams:
        object-store-memory: "500000000"
      template:
        metadata:
          labels:
            app.kubernetes.io/part-of: tandem
            app.kubernetes.io/component: worker
        spec:
          enableServiceLinks: false
          automountServiceAccountToken: false
          terminationGracePeriodSeconds: 60 # Ray drains a node for up to 30 s, in which its streams move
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
                  app.kubernetes.io/component: worker
          containers:
            - name: worker
              image: tandem
              env:
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: tandem-secrets, key: hf_token, optional: true}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: tmp, mountPath: /tmp}
                - {name: models, mountPath: /cache}
              # The probes check Ray. Tandem's router watches the worker itself, and replaces it when it hangs.
              startupProbe:
                httpGet: {path: /api/healthz, port: 52365}
                periodSeconds: 2
                timeoutSeconds: 2
                failureThreshold: 90
          volumes:
            - {name: tmp, emptyDir: {}}
            - {name: models, emptyDir: {}}
