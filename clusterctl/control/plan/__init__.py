"""`plan`: whether a job fits a cluster, before any GPU is taken."""
