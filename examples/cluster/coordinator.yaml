# A coordinator for any number of runs. It keeps nothing on disk, and may come back empty.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ft-coordinator
spec:
  replicas: 1
  strategy:
    type: Recreate  # a rolling update would run two at once
  selector:
    matchLabels: {app: ft-coordinator}
  template:
    metadata:
      labels: {app: ft-coordinator}
    spec:
      containers:
        - name: coordinator
          image: lightning-ft  # yours: this repository, installed, as the working directory
          command: [lightning-ft, coordinator, --host, $(POD_IP), --port, "29600"]
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - containerPort: 29600
          readinessProbe:
            tcpSocket: {port: 29600}
            periodSeconds: 2
          resources:
            requests: {cpu: 500m, memory: 1Gi}
---
# Headless: the name resolves to the pod itself, once that is ready. Machines look it up again when they reconnect.
apiVersion: v1
kind: Service
metadata:
  name: ft-coordinator
spec:
  clusterIP: None
  selector: {app: ft-coordinator}
  ports:
    - port: 29600
---
# The coordinator and gloo trust whoever reaches them, so only training pods may.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lightning-ft
spec:
  podSelector:
    matchExpressions:
      - {key: app, operator: In, values: [ft-coordinator, ft-trainer]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: ft-trainer}
