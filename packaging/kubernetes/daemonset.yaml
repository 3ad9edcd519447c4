apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: allotd
  namespace: kube-system
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: allotd}
  updateStrategy:
    # A node has one ledger, so the old daemon must end before the new one starts.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: allotd}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9770"
        prometheus.io/path: /cgi-bin/metrics
    spec:
      # The daemon learns from the kernel who its clients are and when they end, so it must see their processes.
      hostPID: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      priorityClassName: system-node-critical
      # Nodes with accelerators are usually tainted.
      tolerations:
        - operator: Exists
      nodeSelector: {kubernetes.io/os: linux}
      securityContext:
        runAsUser: 64770
        runAsGroup: 64770
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The kubelet makes the directory for root. Clients trust only a daemon that owns it.
        - name: own-directory
          image: allotd:0.2.0
          command: [chown, "64770:64770", /run/allot]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: run, mountPath: /run/allot}
      containers:
        - name: allotd
          image: allotd:0.2.0
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # There is no CPU limit, because clients wait only 100 ms for an answer.
          resources:
            requests: {cpu: 100m, memory: 32Mi}
            limits: {memory: 256Mi}
          startupProbe:
            exec: {command: [allot, status]}
            periodSeconds: 1
            failureThreshold: 30
          livenessProbe:
            exec: {command: [allot, status]}
            timeoutSeconds: 10
          volumeMounts:
            - {name: run, mountPath: /run/allot}
            - {name: cgroups, mountPath: /host/cgroup, readOnly: true}
            - {name: settings, mountPath: /etc/allot, readOnly: true}
        - name: metrics
          image: allotd:0.2.0
          command: [httpd, -f, -p, "9770", -h, /srv]
          ports:
            - {name: metrics, containerPort: 9770}
          securityContext:
            # Another user than the daemon's, so that the part which faces the network cannot touch the ledger.
            runAsUser: 64771
            runAsGroup: 64771
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 10m, memory: 16Mi}
            limits: {memory: 128Mi}
          volumeMounts:
            - {name: run, mountPath: /run/allot, readOnly: true}
      volumes:
        # The socket and the ledger, which outlive this pod.
        - name: run
          hostPath: {path: /run/allot, type: DirectoryOrCreate}
        # The other pods' CPU limits and cpusets.
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: settings
          configMap: {name: allot, optional: true}
