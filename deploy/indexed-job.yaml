# The Fashion-MNIST example on four pods. Needs Kubernetes 1.31, the image of deploy/Dockerfile,
# a storage class that offers ReadWriteMany, and a token:
#   kubectl create secret generic fashion-mnist --from-literal=token="$(openssl rand -hex 16)"
# To resize it, wait for the old pods to save, and then apply the new size:
#   kubectl delete job fashion-mnist --cascade=foreground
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
# Gives the pod of index 0 the name fashion-mnist-0.fashion-mnist.
apiVersion: v1
kind: Service
metadata:
  name: fashion-mnist
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: fashion-mnist
---
apiVersion: batch/v1
kind: Job
metadata:
  name: fashion-mnist
spec:
  completionMode: Indexed
  # These two and LIMBER_REPLICAS are one number.
  completions: 4
  parallelism: 4
  # The ranks finish together, and an index that has succeeded never runs again. So one success is
  # the job's: a pod that is lost just then would wait for its peers in vain.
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
      # It lost a peer (75) or stopped on request (143), and saved.
      - action: Ignore
        onExitCodes:
          containerName: trainer
          operator: In
          values: [75, 143]
  template:
    spec:
      subdomain: fashion-mnist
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
            - name: LIMBER_REPLICAS
              value: "4"
            - name: LIMBER_COORDINATOR
              value: fashion-mnist-0.fashion-mnist:29400
            - name: LIMBER_TOKEN
              valueFrom:
                secretKeyRef:
                  name: fashion-mnist
                  key: token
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
