# kubectl apply -f deploy/jobset.yaml, once the image, the bucket and the service account are yours.
# Not run on a cluster. The tests check that it agrees with itself and with the launcher.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: moe
spec:
  failurePolicy:
    maxRestarts: 50  # Each restarts all pods, which then resume from the newest checkpoint.
    rules:
      - name: mistake
        action: FailJobSet
        onJobFailureReasons: [PodFailurePolicy]
  replicatedJobs:
    - name: workers
      template:
        spec:
          parallelism: 4
          completions: 4
          completionMode: Indexed
          backoffLimit: 0
          podFailurePolicy:
            rules:
              # Status 2 is a mistake in the command or the data, which no restart mends.
              - action: FailJob
                onExitCodes: {containerName: train, operator: In, values: [2]}
          template:
            spec:
              restartPolicy: Never
              serviceAccountName: my-account  # It must be allowed to write to the bucket.
              terminationGracePeriodSeconds: 300  # For a step, an evaluation and a save.
              containers:
                - name: train
                  image: paxml-moe
                  args:
                    - --exp=DeepSeekV2Lite
                    - --job_log_dir=gs://my-bucket/run
                    - --fdl.TRAIN_DATA=gs://my-bucket/tokens
                    - --fdl.TOPOLOGY=h100-32
                    - "--fdl.ICI_MESH_SHAPE={'fsdp': -1}"
                    - --fdl.GLOBAL_BATCH_SIZE=64
                    - --fdl.SAVE_INTERVAL_SECONDS=1800
                    - --server_addr=moe-workers-0-0.moe:9876
                    - --num_hosts=4
                    - --host_idx=$(HOST_INDEX)
                  env:
                    - name: HOST_INDEX
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
                    - name: NO_GCE_CHECK  # Lets the pod ask for its service account's credentials.
                      value: "false"
                  resources:
                    limits: {nvidia.com/gpu: 8}
                  volumeMounts:
                    - {name: shared-memory, mountPath: /dev/shm}
              volumes:
                - name: shared-memory  # NCCL needs more than a container's 64 MB.
                  emptyDir: {medium: Memory}
