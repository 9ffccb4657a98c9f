"""Reads, writes, hashes, downloads and copies files. It runs on nodes; the laptop and runner use it too."""
