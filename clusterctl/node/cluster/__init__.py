"""The supervisor, which keeps a node's Ray running from `up` to `down`."""
