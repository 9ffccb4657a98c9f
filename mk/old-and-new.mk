# Programs that are older or newer than the system's, from conda-forge. Without micromamba their tests skip.
PROGRAMS := .build/programs

test-slow: $(PROGRAMS)/python-3.6 $(PROGRAMS)/python-3.9 $(PROGRAMS)/openssh-10

$(PROGRAMS)/%:
	if command -v micromamba >/dev/null; then \
	  micromamba create -qy -p $(CURDIR)/$@ -c conda-forge $(subst -,=,$*) && chmod -R go+rX $@ || { rm -rf $@; false; }; \
	else echo "There is no micromamba, so the tests that need $* will be skipped"; fi
