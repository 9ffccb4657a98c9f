# The lab has no route out, so the wheels from which its laptop builds runtimes are fetched first.
PACKAGES += sudo podman crun uidmap
WHEELS := .build/wheels
CAPS := $(WHEELS)/caps.txt
DOWNLOAD = $(VENV)/bin/pip download -q --dest $@ \
	--python-version $$(/usr/bin/python3 -c 'import platform; print(platform.python_version())')

test-setup: $(WHEELS)/ray
test-slow: $(WHEELS)/ray-oldest $(WHEELS)/builtin

# `up` takes no release beyond the presets' caps, so a folder with only the newest ones would not do.
$(CAPS): clusterctl/control/runtimes/presets.py | setup
	mkdir -p $(@D)
	$(VENV)/bin/python -c 'from clusterctl.control.runtimes.presets import caps; print(*caps([], False), sep="\n")' > $@ \
	  || { rm $@; false; }

$(WHEELS)/ray: | $(CAPS)
	$(DOWNLOAD) --only-binary :all: -c $(CAPS) 'ray[default]' pip || { rm -rf $@; false; }

$(WHEELS)/ray-oldest: | setup
	$(DOWNLOAD) --only-binary :all: 'ray[default]==2.55.*' pip || { rm -rf $@; false; }

# The preset under its caps, DeepSpeed as the source archive that it is published as. Then all that the
# tests' own environment has, which adds its build of torch.
$(WHEELS)/builtin: | $(CAPS)
	echo torch | $(UV) pip compile -q -p $(VENV) pyproject.toml --extra train -c $(CAPS) --excludes /dev/stdin > $@.txt
	$(DOWNLOAD) --no-deps -r $@.txt || { rm -rf $@; false; }
	$(DOWNLOAD) --no-deps $$($(UV) pip freeze -q -p $(VENV) --exclude-editable) || { rm -rf $@; false; }
