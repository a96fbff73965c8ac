# One sweep on a cluster that lives as long as the job. Needs KubeRay 1.5.1 or later. See docs/clusters.md.
# Push the image where your cluster can pull it, and create first:
#   the Secret `nilmbench`, with NILMBENCH_STORE, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and any MLFLOW_TRACKING_*
#   the PersistentVolumeClaim `nilmbench-workspace`, which keeps the results and the cache
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: nilmbench
spec:
  entrypoint: nilmbench sweep --study redd-opm --address auto
  shutdownAfterJobFinishes: true
  # One failed trial makes the exit code 1, and a retry would start a new cluster only to repeat that failure.
  # To resume from the cache, delete the RayJob and apply it again.
  backoffLimit: 0
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          securityContext: {runAsNonRoot: true, fsGroup: 1000}
          containers:
            - name: head
              image: nilmbench  # its home folder holds the file that keeps the head from the metadata addresses
              envFrom: [{secretRef: {name: nilmbench}}]
              resources: {limits: {cpu: "2", memory: 8Gi}}
              volumeMounts: [{name: workspace, mountPath: /workspace}]
          volumes:
            - name: workspace
              persistentVolumeClaim: {claimName: nilmbench-workspace}
    workerGroupSpecs:
      - groupName: workers
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            securityContext: {runAsNonRoot: true}
            containers:
              - name: worker
                image: nilmbench
                envFrom: [{secretRef: {name: nilmbench}}]
                resources: {limits: {cpu: "4", memory: 12Gi}}
