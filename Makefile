# Resolved outside the clone, where pyenv would insist on the version in .python-version.
PYTHON ?= $(shell cd / && python3 -c 'import sys; print(sys.executable)')
TASKS := demo test quick lint docs wheel constraints

.PHONY: $(TASKS)
$(TASKS):
	@"$(PYTHON)" dev.py $@
