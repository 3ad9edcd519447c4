apiVersion: v1
kind: Pod
metadata:
  name: training
spec:
  restartPolicy: Never
  initContainers:
    - name: allot
      image: allotd:0.2.0
      command: [cp, -r, /opt/allot/bin, /opt/allot/libexec, /allot]
      # A pod gets exclusive CPUs only if each of its containers has both limits.
      resources:
        limits: {cpu: 1, memory: 64Mi}
      volumeMounts:
        - {name: allot, mountPath: /allot}
  containers:
    - name: training
      image: your-training-image
      command: [/allot/bin/allot, run, --]
      args: [torchrun, --standalone, --nproc-per-node, "2", train.py]
      env:
        # A job that starts while the node's daemon is away then joins it later, and starts none of its own.
        - {name: ALLOT_SOCKET, value: /run/allot/allot.sock}
      resources:
        limits: {cpu: 24, memory: 128Gi, nvidia.com/gpu: 2}
      volumeMounts:
        - {name: allot, mountPath: /allot, readOnly: true}
        - {name: allot-socket, mountPath: /run/allot, readOnly: true}
  volumes:
    - name: allot
      emptyDir: {}
    - name: allot-socket
      hostPath: {path: /run/allot, type: DirectoryOrCreate}
