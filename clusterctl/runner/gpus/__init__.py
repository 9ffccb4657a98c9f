"""The GPU broker: one process on the head that leases cards for the queue's jobs, from `up` to `down`.

Ray chooses which of a node's cards a process gets. So each card that this cluster has not leased is withheld
from Ray, by a placement group that holds it. A card is leased before it is opened to Ray. Its lease is given
up only when its job has no process left and it has been withheld again.
The cards of a job with `[placement.on]` are never opened: it is told which they are, and uses them directly.

The placement groups, the leases and the verdicts all outlast the broker, so another can take over any time.
"""
