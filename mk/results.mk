# The report is tested in a real browser.
PACKAGES += chromium

.PHONY: schemas
schemas: setup
	for kind in inventory job playbook; do $(VENV)/bin/clusterctl schema $$kind > docs/schemas/$$kind.json; done
