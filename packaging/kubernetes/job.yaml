# Four workers as an indexed Job, of which worker 0 runs the scheduler. See docs/guides/cluster.md.
#
#   kubectl create secret generic train-token --from-literal=token="$(openssl rand -hex 16)"
#   kubectl apply -f job.yaml
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  # Headless, so that each pod has a name: train-0.train, train-1.train and so on.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  # Both must equal PUSHMESH_WORKERS.
  completions: 4
  parallelism: 4
  # A replaced pod cannot enter a job that has assembled, so one failure ends all.
  backoffLimit: 0
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      containers:
        - name: worker
          image: registry.example.com/train:latest # Your program, with Pushmesh installed.
          command: [python, train.py]
          env:
            - name: PUSHMESH_SCHEDULER
              value: train-0.train:7100
            - name: PUSHMESH_HOST_SCHEDULER
              value: "1"
            - name: PUSHMESH_WORKERS
              value: "4"
            - name: PUSHMESH_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: PUSHMESH_TOKEN
              valueFrom:
                secretKeyRef:
                  name: train-token
                  key: token
            # Pods may wait long for a node or an image.
            - name: PUSHMESH_JOIN_TIMEOUT
              value: 30min
