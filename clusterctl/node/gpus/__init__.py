"""A node's GPUs: detection, health, use, and the leases by which accounts share them."""
