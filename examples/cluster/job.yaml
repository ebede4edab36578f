# Trains the minGPT example as an Indexed Job (Kubernetes 1.33 or later). Each pod is one machine, with two GPUs.
#
#   kubectl create secret generic mingpt --from-literal=token="$(openssl rand -hex 32)"
#   kubectl apply -f examples/cluster/coordinator.yaml -f examples/cluster/job.yaml
apiVersion: batch/v1
kind: Job
metadata:
  name: mingpt
spec:
  completionMode: Indexed  # gives each pod its JOB_COMPLETION_INDEX, and a replacement the same one
  completions: 3  # num_nodes, and one more for each warm spare
  parallelism: 3
  backoffLimitPerIndex: 6  # a pod that keeps failing uses up its own retries, and the others go on
  podReplacementPolicy: Failed  # a replacement starts only when its predecessor has gone
  podFailurePolicy:
    rules:
      - action: Ignore  # preempted or evicted: replace it, and use up no retry
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
      - action: Ignore  # the run is unfinished, and the same command resumes it
        onExitCodes: {containerName: train, operator: In, values: [75]}
  template:
    metadata:
      labels: {app: ft-trainer}
    spec:
      restartPolicy: Never  # the two policies above require it
      terminationGracePeriodSeconds: 120  # time for one step and one snapshot
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: train
          image: lightning-ft  # yours: this repository, installed, as the working directory
          command:
            - python
            - examples/mingpt/train.py
            - run_dir=/runs/mingpt
            - trainer.accelerator=cuda
            - trainer.devices=2  # as many as the pod has GPUs
            - ++trainer.deterministic=true  # on GPUs, equal bits need it
            - ++trainer.num_nodes=3
            # The Job's UID names the run, so that a new Job is not taken for a latecomer to a finished one.
            # For etcd: etcd://etcd-0.etcd:2379/$(JOB_UID), or several members within single quotes.
            - ++strategy.coordinator=tcp://ft-coordinator:29600/$(JOB_UID)
          env:
            - name: JOB_UID
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}
            - name: LIGHTNING_FT_TOKEN
              valueFrom:
                secretKeyRef: {name: mingpt, key: token}
            - name: OMP_NUM_THREADS  # equal bits need equal thread counts, whatever the node's size
              value: "1"
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 2, memory: 16Gi}
          volumeMounts:
            - {name: runs, mountPath: /runs}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: runs
          persistentVolumeClaim: {claimName: mingpt-runs}
        - name: shm  # NCCL and loaders' workers need more than a container's 64 MB. It counts as the pod's memory.
          emptyDir: {medium: Memory, sizeLimit: 4Gi}
---
# Pods heal each other over the network. The disk is for snapshots, in case all are lost at once.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: mingpt-runs
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Gi}
