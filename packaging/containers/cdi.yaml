# Copy this file to /etc/cdi/allot.yaml. A container that is given `--device allot.local/cpu=all` then has
# `allot` on its PATH, the Python hook and the node's daemon.
cdiVersion: 0.5.0
kind: allot.local/cpu
devices:
  - name: all
    containerEdits:
      mounts:
        - hostPath: /opt/allot/bin/allot
          containerPath: /usr/local/bin/allot
          options: [bind, ro, nosuid, nodev]
        - hostPath: /opt/allot/bin/allotd
          containerPath: /usr/local/bin/allotd
          options: [bind, ro, nosuid, nodev]
        - hostPath: /opt/allot/libexec/allot
          containerPath: /usr/local/libexec/allot
          options: [bind, ro, nosuid, nodev]
        - hostPath: /run/allot
          containerPath: /run/allot
          options: [bind, ro, nosuid, nodev]
