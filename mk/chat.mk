# The renderer beside transformers and TRL. See docs/benchmarks.md.

.PHONY: bench-examples check-templates

bench-examples: test-setup
	@PYTHONPATH=$(TRL) $(VENV)/bin/python -m benchmarks.examples $(ARGS)

# ARGS names more folders of templates.
check-templates: test-setup
	@PYTHONPATH=$(TRL) $(VENV)/bin/python -m benchmarks.templates $(TRL)/trl/chat_templates $(ARGS)
