.PHONY: compat-package test-compat dist-compat

suites: test-compat
dist: dist-compat

compat-package: python-package
	"$(VENV)/python" -m pip install -q --no-build-isolation ./bindings/compat

test-compat: compat-package
	@$(SETUP) training mpi compat
	PATH="$(VENV):$$PATH" $(PYTEST) tests/compat

# With no options, the wheel is built from the sdist, which proves that the sdist is complete.
dist-compat: dist-tools
	$(WITH_DIST_TOOLS) pyproject-build -q --no-isolation --outdir dist bindings/compat
