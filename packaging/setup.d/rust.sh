# shellcheck shell=bash
# cargo with clippy and rustfmt, and libclang for bindgen. An installed cargo is used if it is new
# enough. Otherwise one comes from conda-forge into build/cargo, or on Debian 12 from apt.

has_cargo() {
  local PATH=$PWD/build/cargo/bin:$PATH:${CARGO_HOME:-${HOME:-/root}/.cargo}/bin version
  version=$(cargo --version 2>/dev/null | cut -d' ' -f2) &&
    printf '1.85\n%s\n' "$version" | sort -CV &&
    cargo clippy --version >/dev/null 2>&1 && cargo fmt --version >/dev/null 2>&1
}

has_libclang() {
  [[ -n ${LIBCLANG_PATH:-} ]] || PATH=$PATH:/sbin ldconfig -p | grep -E 'libclang(-[0-9]+)?\.so'
}

probe_rust() {
  need libclang libclang1 has_libclang
  need git git has git
  if ! has_cargo && ! has micromamba && is_release bookworm; then
    need cargo cargo-web has_cargo
    need clippy rust-web-clippy has_cargo
    need rustfmt rustfmt-web has_cargo
    need "certificates for cargo" ca-certificates test -s /etc/ssl/certs/ca-certificates.crt
  fi
}

provide_rust() {
  has_cargo || from_conda build/cargo 'rust>=1.85' ||
    die "install Rust 1.85 or later with clippy and rustfmt, by rustup for example, and try again"
}
