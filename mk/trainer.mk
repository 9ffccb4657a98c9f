# The built-in trainer beside TRL's, and with shared prompts beside without. See docs/benchmarks.md.

TRL_VERSION := 1.21.0
TRL := .build/trl-$(TRL_VERSION)

.PHONY: bench-trl bench-shared-prompts

bench-trl: test-setup $(TRL)/trl/__init__.py
	@PYTHONPATH=$(TRL) $(VENV)/bin/python -m benchmarks.beside_trl $(ARGS)

bench-shared-prompts: test-setup
	@$(VENV)/bin/python -m benchmarks.shared_prompts $(ARGS)

# Without its dependencies, so that both trainers run on the same torch and transformers.
$(TRL)/trl/__init__.py: | setup
	$(UV) pip install -q -p $(VENV) --no-deps --target $(TRL) trl==$(TRL_VERSION)
