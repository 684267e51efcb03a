.PHONY: test-docs options-page

suites: test-docs

# The examples use the installed tree that java-package leaves in build/portable.
test-docs: compat-package nixl-package java-package rust-tools
	@$(SETUP) training mpi
	$(CARGO) build -q --locked -p pushmesh -p pushmesh-examples
	$(WITH_CARGO) PYTHONPATH="$(CURDIR)/tests/python" $(PYTEST) tests/docs

options-page: python-package
	"$(VENV)/python" packaging/options_page.py >build/options.md
	mv build/options.md docs/reference/options.md
