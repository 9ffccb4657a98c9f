"""Reads, writes, hashes, downloads and copies files on a node."""
