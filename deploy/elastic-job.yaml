# The Fashion-MNIST example on 2 to 8 pods, which train on when one is lost or added. Needs what
# indexed-job.yaml does, but for the token. To resize it, to no fewer than LIMBER_REPLICAS:
#   kubectl patch job fashion-mnist -p '{"spec": {"completions": 6, "parallelism": 6}}'
# Where pods are often preempted use training.yaml, since a Job replaces each later than the last.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: fashion-mnist
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 1Gi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: fashion-mnist
spec:
  completionMode: Indexed
  # These two are one number.
  completions: 4
  parallelism: 4
  # The ranks finish together, so one success is the job's.
  successPolicy:
    rules:
      - succeededCount: 1
  backoffLimit: 6
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      # `limber stop` has saved the job, and no pod is to be replaced.
      - action: FailJob
        onExitCodes:
          containerName: trainer
          operator: In
          values: [3]
      # Evicted or preempted, even if it was killed before it could exit.
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
      # It found no place in the job or too few peers (75), or left on request (143).
      - action: Ignore
        onExitCodes:
          containerName: trainer
          operator: In
          values: [75, 143]
  template:
    spec:
      restartPolicy: Never
      # Two optimizer steps and a save must fit.
      terminationGracePeriodSeconds: 120
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        # Or each new pod would open the running job's secrets to the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: limber-fashion-mnist
          imagePullPolicy: IfNotPresent
          args: ["--effective-epochs", "20", "--max-batch-size", "4096"]
          env:
            - name: LIMBER_DIR
              value: /data/job
            - name: LIMBER_STOP_CODE
              value: "3"
            # The pods of the first two indices begin the job, and the others join it.
            - name: LIMBER_REPLICAS
              value: "2"
            - name: LIMBER_ELASTIC_MIN_REPLICAS
              value: "2"
            - name: LIMBER_ELASTIC_MAX_REPLICAS
              value: "8"
            # OpenMP and LibTorch would start a thread for each of the node's cores.
            - name: OMP_NUM_THREADS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
          resources:
            requests:
              cpu: "1"
              memory: 512Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - name: data
              mountPath: /data
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: fashion-mnist
