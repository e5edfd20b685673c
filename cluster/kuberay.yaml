# One autoscaling Ray cluster for one sweep, with KubeRay 1.6 or newer:
#
#   kubectl create -f cluster/kuberay.yaml
#
# Each such command creates a new job, which resumes the sweep. `kubectl apply` cannot be used.
#
# Fill in:
# - an image with `harness` and `ray` on its PATH, from `pip install ".[cluster]"`. That extra installs
#   ray[default], for the dashboard that KubeRay submits the job through.
# - rayVersion, to match the image.
# - a ReadWriteMany volume that has suites/ and data/ and supports flock. The store and the reports
#   are written to it.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  generateName: harness- # a RayJob runs once, so each needs a unique name
spec:
  entrypoint: >-
    harness run /shared/suites/papers/deaan-table4.yaml --address auto
    --data-root /shared/data --store /shared/runs --reports /shared/reports
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    # KubeRay generates a token and passes it to every node, the autoscaler and the submitter.
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 600 # a new worker has to fill its cache again
    headGroupSpec:
      rayStartParams:
        # No trial runs on the head.
        num-cpus: "0"
        num-gpus: "0"
        # Only settings pass through the object store, which by default takes 30% of the memory.
        object-store-memory: &object-store "1000000000"
      template:
        metadata: &metadata
          annotations:
            # Mounted as ~/ray_bootstrap_config.yaml. While that file exists, Ray does not query the
            # cloud's metadata addresses for its platform. KubeRay's autoscaler does not read it.
            # Unlike a ConfigMap, an annotation lets this manifest be created any number of times.
            ray-bootstrap-config: "{}"
        spec:
          containers:
            - name: head
              image: &image your-registry/harness:latest
              workingDir: /shared # for relative paths in a suite
              env: &env
                - {name: HOME, value: /scratch}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: HARNESS_CACHE, value: /scratch/harness}
                - {name: HF_HOME, value: /shared/huggingface}
              resources:
                # The driver runs here, beside the dashboard: it reads the data and writes the report.
                limits: {cpu: "4", memory: 16Gi}
              # KubeRay adds a /dev/shm in memory, as large as the container's limit. NCCL needs it.
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
                - {name: scratch, mountPath: /scratch}
                - name: bootstrap
                  mountPath: /scratch/ray_bootstrap_config.yaml
                  subPath: ray_bootstrap_config.yaml
          volumes: &volumes
            - {name: shared, persistentVolumeClaim: {claimName: harness}}
            - {name: scratch, emptyDir: {}}
            - name: bootstrap
              downwardAPI:
                items:
                  - path: ray_bootstrap_config.yaml
                    fieldRef: {fieldPath: "metadata.annotations['ray-bootstrap-config']"}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 2
        rayStartParams:
          object-store-memory: *object-store
        template:
          metadata: *metadata
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                workingDir: /shared
                env: *env
                resources:
                  # Ray and its autoscaler take the worker's size from these limits.
                  limits: {cpu: "32", memory: 96Gi, nvidia.com/gpu: "4"}
                volumeMounts: *mounts
            volumes: *volumes
