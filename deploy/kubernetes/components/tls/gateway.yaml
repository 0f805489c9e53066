apiVersion: apps/v1
kind: Deployment
metadata:
  name: tandem-gateway
spec:
  template:
    metadata:
      annotations:
        prometheus.io/scheme: https
    spec:
      containers:
        - name: gateway
          env:
            - {name: TANDEM_TLS_CERT, value: /etc/tandem/tls/tls.crt}
            - {name: TANDEM_TLS_KEY, value: /etc/tandem/tls/tls.key}
          volumeMounts:
            - {name: tls, mountPath: /etc/tandem/tls, readOnly: true}
          startupProbe:
            httpGet: {scheme: HTTPS}
          livenessProbe:
            httpGet: {scheme: HTTPS}
          readinessProbe:
            httpGet: {scheme: HTTPS}
      volumes:
        - name: tls
          secret: {secretName: tandem-tls}
