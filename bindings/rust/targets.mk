# The Rust crates. In these targets they link the library of `make build`, so it is compiled once.

WITH_CARGO = PATH="$(CURDIR)/build/cargo/bin:$$PATH:$${CARGO_HOME:-$$HOME/.cargo}/bin" \
             CARGO_BUILD_JOBS=$(JOBS)
CARGO = $(WITH_CARGO) PUSHMESH_LIB_DIR="$(CURDIR)/$(RELEASE)/lib" \
        CARGO_TARGET_DIR="$(CURDIR)/build/rust" cargo

.PHONY: rust-tools rust-bindings test-rust test-rust-crates test-rust-packages lint-rust \
        format-rust dist-rust conformance-rust bench-rust

suites: test-rust
lint: lint-rust
format: format-rust
dist: dist-rust

rust-tools:
	@$(SETUP) rust

# After a change to the C headers.
rust-bindings: rust-tools
	$(CARGO) run -q -p pushmesh-generate

test-rust: test-rust-crates test-rust-packages

# The ignored tests need a CUDA driver, and get its double.
test-rust-crates: rust-tools
	@$(SETUP) build gtest cuda
	$(CONFIGURE) -B $(RELEASE) -DPUSHMESH_TESTS=ON
	$(BUILD) $(RELEASE) --target pushmesh pushmesh_cli cuda_double
	PATH="$(CURDIR)/$(RELEASE)/bin:$$PATH"; LD_LIBRARY_PATH="$(CURDIR)/$(RELEASE)/tests/gpu" \
	  CUDA_DOUBLE_STRICT=1 $(CARGO) test -q --locked -p pushmesh -p pushmesh-examples -- --include-ignored

# With the flags of `make build`, ccache serves its builds from source.
test-rust-packages: dist-rust portable
	@$(SETUP) ccache
	$(WITH_CARGO) PUSHMESH_CMAKE_ARGS=-DPUSHMESH_WERROR=$(WERROR) bindings/rust/test_packages.sh

lint-rust: rust-tools build
	$(CARGO) fmt --all --check
	$(CARGO) run -q --locked -p pushmesh-generate -- --check
	$(CARGO) clippy -q --locked --workspace --all-targets -- -D warnings
	RUSTDOCFLAGS='-D warnings' $(CARGO) doc -q --locked --no-deps -p pushmesh -p pushmesh-sys

format-rust: rust-tools
	$(CARGO) fmt --all

# test-rust-packages does the verifying. Before 1.90, cargo would look for pushmesh-sys in the registry.
dist-rust: rust-tools
	$(CARGO) package -q --locked --no-verify --allow-dirty -p pushmesh-sys -p pushmesh \
	  --config 'patch.crates-io.pushmesh-sys.path="bindings/rust/pushmesh-sys"'
	mkdir -p dist
	cp $(patsubst %,build/rust/package/%-$(file < VERSION).crate,pushmesh pushmesh-sys) dist

conformance-rust: rust-tools build
	$(CARGO) build -q --locked -p pushmesh-conformance
	mkdir -p build/conformance
	ln -sf ../rust/debug/pushmesh-conformance build/conformance/rust

bench-rust: rust-tools build
	$(CARGO) build -q --locked --release -p pushmesh-bench
	mkdir -p build/bench
	ln -sf ../rust/release/pushmesh-bench build/bench/rust
