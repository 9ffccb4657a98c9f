"""The GPU broker: one process on the head that leases cards for the queue's jobs, and ends with the last.

Ray chooses which of a node's cards a process gets. So each card that this cluster has not leased is withheld
from Ray, by a placement group that holds it. A card is leased before it is opened to Ray, and its lease is
given up only after it has been withheld again, which Ray allows only once no process holds it.
"""
