PYTHON ?= python3
TOX := .venv/bin/tox

.PHONY: demo docs test

# TEXT is the file to train on.
demo: $(TOX)
	$(TOX) -q -e demo -- $(if $(TEXT),"$(TEXT)")

# Builds the manual into site/.
docs: $(TOX)
	$(TOX) -q -e docs

# ARGS go to pytest. Unless they have an -m, it leaves out slow tests and those that need services.
test: $(TOX)
	$(TOX) -e test -- $(ARGS)

$(TOX):
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet "tox>=4.22"
