"""Other tools' formats: launch scripts become jobs, and inventories become KubeRay manifests."""
