# A step over a slow link, beside the last commit that reduced gradients after every pass. See docs/benchmarks.md.

BEFORE_COMMIT := 6533e13
BEFORE := .build/clusterctl-$(BEFORE_COMMIT)

.PHONY: bench-network

bench-network: test-setup $(BEFORE)/.built .build/verl/.built
	@CLUSTERCTL_TEST_INSTALL=$(CONTROL) $(VENV)/bin/python -m benchmarks.network --before $(BEFORE) --verl .build/verl $(ARGS)

$(BEFORE)/.built: | setup
	$(UV) venv -q --clear -p $(VENV)/bin/python $(@D)
	mkdir $(@D)/source && git archive $(BEFORE_COMMIT) | tar -x -C $(@D)/source
	$(UV) pip install -q -p $(@D) --compile-bytecode $(@D)/source
	touch $@
