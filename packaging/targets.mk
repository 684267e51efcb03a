# The packages, which docs/internals/packaging.md describes, and the baseline of the C ABI.

VERSION := $(file < VERSION)
PORTABLE := build/portable
GPU_BUNDLE := build/gpu-bundle
WITH_DIST_TOOLS := PATH="$(CURDIR)/build/dist-venv/bin:$$PATH"

.PHONY: dist dist-tools dist-library portable dist-tarball dist-deb dist-python gpu-bundle \
        test-abi abi-baseline lint-packaging

dist: dist-tarball dist-deb dist-python
suites: test-abi
lint: lint-packaging

dist-tools:
	@$(SETUP) build dist
	@mkdir -p dist

# What is released has CUDA support, whether or not this machine has a GPU.
dist-library: dist-tools
	@$(SETUP) cuda
	$(CONFIGURE) -B $(RELEASE) -DPUSHMESH_CUDA=ON
	$(BUILD) $(RELEASE) --target pushmesh pushmesh_cli

# An installed tree that needs only glibc and libstdc++.
portable: dist-library
	rm -rf $(PORTABLE)
	cmake --install $(RELEASE) --strip --prefix $(PORTABLE) >/dev/null
	$(WITH_DIST_TOOLS) python packaging/bundle.py $(PORTABLE)

dist-tarball: TARBALL = pushmesh-$(VERSION)-linux-$(shell uname -m)
dist-tarball: portable
	tar -czf dist/$(TARBALL).tar.gz -C $(PORTABLE) --sort=name --owner=0 --group=0 \
	  --transform 's,^\.,$(TARBALL),S' .

dist-deb: dist-library
	$(WITH_DIST_TOOLS) packaging/deb.sh $(RELEASE) dist

# The wheel is built from the sdist, which proves that the sdist is complete.
dist-python: SDIST := build/sdist/pushmesh-$(VERSION)
dist-python: dist-tools
	@$(SETUP) cuda
	rm -rf build/sdist dist/pushmesh-*.whl
	mkdir -p $(SDIST)/build
	$(WITH_DIST_TOOLS) pyproject-build -q --no-isolation --sdist --outdir dist
	tar -xzf dist/pushmesh-$(VERSION).tar.gz -C build/sdist
	ln -s ../../../cuda $(SDIST)/build/cuda
	$(WITH_DIST_TOOLS) pyproject-build -q --no-isolation --wheel --outdir build/sdist \
	  -Ccmake.define.PUSHMESH_WERROR=$(WERROR) -Ccmake.define.PUSHMESH_CUDA=ON $(SDIST)
	$(WITH_DIST_TOOLS) python packaging/repair_wheel.py build/sdist/*.whl dist

gpu-bundle: dist-library dist-python
	@$(SETUP) gtest
	$(CONFIGURE) -B $(RELEASE) -DPUSHMESH_TESTS=ON
	$(BUILD) $(RELEASE) --target gpu_test gpu_bench
	$(WITH_DIST_TOOLS) packaging/gpu_bundle.sh $(RELEASE) dist/pushmesh-$(VERSION)-*.whl $(GPU_BUNDLE)

test-abi:
	@$(SETUP) build abi
	python3 packaging/abi.py check

# At each release, so that what it adds is protected too.
abi-baseline:
	@$(SETUP) build abi
	python3 packaging/abi.py record

lint-packaging: lint-tools
	"$(LINTERS)/mypy" --cache-dir build/lint/mypy $(filter-out %/tidy.py,$(wildcard packaging/*.py))
