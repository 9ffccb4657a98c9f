# The agents' tests read real chat templates, which TRL's wheel holds. mk/trainer.mk installs it.
.SECONDEXPANSION:
quick-setup: $$(TRL)/trl/__init__.py
