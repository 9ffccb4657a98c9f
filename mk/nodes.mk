# The lab has no route out, so the wheels from which its laptop builds runtimes are fetched first.
PACKAGES += sudo podman crun uidmap
WHEELS := .build/wheels
DOWNLOAD = $(VENV)/bin/pip download -q --dest $@ \
	--python-version $$(/usr/bin/python3 -c 'import platform; print(platform.python_version())')

test-setup: $(WHEELS)/ray
test-slow: $(WHEELS)/ray-oldest $(WHEELS)/builtin

$(WHEELS)/ray: | setup
	$(DOWNLOAD) --only-binary :all: 'ray[default]' pip || { rm -rf $@; false; }

$(WHEELS)/ray-oldest: | setup
	$(DOWNLOAD) --only-binary :all: 'ray[default]==2.55.*' pip || { rm -rf $@; false; }

# All that the tests' own environment has, DeepSpeed as the source archive that it is published as.
$(WHEELS)/builtin: | setup
	$(DOWNLOAD) --no-deps $$($(UV) pip freeze -q -p $(VENV) --exclude-editable) || { rm -rf $@; false; }
