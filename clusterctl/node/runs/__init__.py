"""The runs on a node's disk: their state, histories, backups and working copies, and freeing their space."""
