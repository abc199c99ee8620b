# sm-launch train -f examples/ddp/job.yaml              rehearses it here
# sm-launch train -f examples/ddp/job.yaml --role ARN   submits it
script: train.py
instance: ml.g4dn.xlarge
nodes: 2
spot: true
max_run: 1800

hyperparameters:
  steps: 300
  lr: 1e-2
  quiet: false

metric_definitions:
  - Name: accuracy
    Regex: accuracy=([0-9.]+)
