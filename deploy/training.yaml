# The Fashion-MNIST example on any number of pods. Needs the image of deploy/Dockerfile, and a
# storage class that offers ReadWriteMany. See docs/kubernetes.md.
#   kubectl apply -f deploy/training.yaml
#   kubectl scale deployment fashion-mnist --replicas 6
#   kubectl wait job fashion-mnist --for condition=Complete --timeout 24h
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
# The ranks. Unlike a Job, a Deployment replaces a pod at once, and does not wait for it to go.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: fashion-mnist
spec:
  replicas: 4
  # A new template replaces all pods together. Recreate would wait for those on lost nodes.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 100%}
  selector:
    matchLabels: {app: fashion-mnist}
  template:
    metadata:
      labels: {app: fashion-mnist}
    spec:
      # Two optimizer steps and a save must fit.
      terminationGracePeriodSeconds: 120
      # The default is to wait five minutes for a lost node.
      tolerations:
        - {key: node.kubernetes.io/unreachable, effect: NoExecute, tolerationSeconds: 10}
        - {key: node.kubernetes.io/not-ready, effect: NoExecute, tolerationSeconds: 10}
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
          command: [env, --block-signal=TERM, limber-pod, train, fashion_mnist]
          args: ["--effective-epochs", "20", "--max-batch-size", "4096"]
          env:
            - name: LIMBER_DIR
              value: /data/job
            # The ranks train on when pods come and go. Without this they save and start again,
            # which any trainer allows.
            - name: LIMBER_ELASTIC_MAX_REPLICAS
              value: "64"
            # OpenMP and LibTorch would start a thread for each of the node's cores.
            - name: OMP_NUM_THREADS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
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
---
# The outcome. When the training ends, this Job's pod scales the Deployment to 0, and the Job is
# Complete, Failed or, after `limber stop`, Suspended. Training does not wait for this pod.
apiVersion: batch/v1
kind: Job
metadata:
  name: fashion-mnist
spec:
  suspend: false
  # Losing the pod is no failure. It lowers this limit when the training has failed, since under a
  # podFailurePolicy it would never be replaced on a lost node.
  backoffLimit: 2147483647
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: fashion-mnist
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: watcher
          image: limber-fashion-mnist
          imagePullPolicy: IfNotPresent
          command: [env, --block-signal=TERM, limber-pod, watch, fashion-mnist]
          env:
            - name: LIMBER_DIR
              value: /data/job
            - name: JOB_UID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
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
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: fashion-mnist
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: fashion-mnist
rules:
  - apiGroups: [apps]
    resources: [deployments/scale]
    resourceNames: [fashion-mnist]
    verbs: [get, patch]
  - apiGroups: [batch]
    resources: [jobs]
    resourceNames: [fashion-mnist]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: fashion-mnist
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: fashion-mnist
subjects:
  - kind: ServiceAccount
    name: fashion-mnist
