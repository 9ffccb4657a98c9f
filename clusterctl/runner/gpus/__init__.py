"""The GPU broker: one process on the head that leases GPUs for the queue's jobs, from `up` to `down`.

Ray chooses which of a node's GPUs a process gets. So each GPU that this cluster has not leased is "withheld"
from Ray, by a placement group that reserves it. Any other GPU is "open". A GPU is leased before it is opened
to Ray. The lease is released only when its job has no process left and the GPU has been withheld again. The
GPUs of a job with `[placement.on]` are never opened: the job is told their IDs, and uses them directly.

The placement groups, the leases and the verdicts all outlast the broker, so a new broker can take over at any
time.
"""
