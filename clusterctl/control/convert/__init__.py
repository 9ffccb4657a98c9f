"""Converts to and from other tools' formats: imports launch scripts, and exports KubeRay manifests."""
