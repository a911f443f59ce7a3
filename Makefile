PYTHON ?= python3
TOX := .venv/bin/tox

.PHONY: demo docs test ui

# TEXT is the file to train on. With -qq, the demo's own last line stays the last.
demo: $(TOX)
	$(TOX) -qq -e demo -- $(if $(TEXT),"$(TEXT)")

# Builds the manual into site/.
docs: $(TOX)
	$(TOX) -q -e docs

# ARGS go to pytest. Unless they have an -m, it leaves out slow tests and those that need services.
test: $(TOX)
	$(TOX) -e test -- $(ARGS)

# Checks the web page's source, and builds it into the package. Only this needs Node.js.
ui:
	cd ui && npm ci --no-audit --no-fund --no-update-notifier --loglevel error
	cd ui && npm run --silent check && npm run --silent build

$(TOX):
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet "tox>=4.22"
