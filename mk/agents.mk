# The agents' tests read real chat templates, which TRL's wheel holds. mk/trainer.mk installs it.
.SECONDEXPANSION:
test-setup: $$(TRL)/trl/__init__.py
