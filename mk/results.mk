# The report is tested in a real browser.
PACKAGES += chromium
