# The report is tested in a real browser.
PACKAGES += chromium

.PHONY: docs
docs: setup
	$(VENV)/bin/python docs/generate.py
