#!/usr/bin/env bash
# Runs an exchange in a new cargo project outside the checkout, in each way of getting the crates and
# the library. `make test-rust-packages` builds what it needs.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
version=$(<"$root/VERSION")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PUSHMESH_LIB_DIR PUSHMESH_VENDORED LD_LIBRARY_PATH
export CARGO_TARGET_DIR=$work/target CARGO_PROFILE_DEV_DEBUG=false

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

# new_project LINE...: the lines go under [dependencies].
new_project() {
  cd "$work"
  rm -rf user
  cargo new -q --vcs none user
  cd user
  printf '%s\n' "$@" >>Cargo.toml
  cp "$root/examples/rust/exchange.rs" src/main.rs
  cp "$root/Cargo.lock" . # For the versions of the other crates, which are then already fetched.
}

# exchange WHAT COMMAND...
exchange() {
  timeout 120 "$root/build/release/bin/pushmesh" run -w 1 -s 1 --serve "${*:2}" -- "${@:2}" >output
  grep -qF 'squared is [1.0, 4.0, 9.0, 16.0]' output || fail "$1: $(<output)"
  echo "ok: $1"
}

# A program that was built from source can be moved, and needs no libpushmesh.so.
exchange_alone() {
  cargo build -q
  mv "$CARGO_TARGET_DIR/debug/user" moved
  [[ $(ldd moved) != *libpushmesh* ]] || fail "$1: the library is not linked statically"
  exchange "$1" ./moved
}

# refused TEXT VARIABLE=VALUE
refused() {
  ! env "$2" cargo build -q 2>output || fail "$2 was accepted"
  grep -qF "$1" output || fail "$2: $(<output)"
  echo "ok: refused, with \"$1\""
}

for crate in pushmesh pushmesh-sys; do
  tar -xzf "$root/dist/$crate-$version.crate" -C "$work"
  cmp "$root/LICENSE" "$work/$crate-$version/LICENSE"
done
new_project "pushmesh = { path = \"../pushmesh-$version\" }" \
  '[patch.crates-io]' "pushmesh-sys = { path = \"../pushmesh-sys-$version\" }"

cmake --install "$root/build/release" --prefix "$work/prefix" >/dev/null
(
  PKG_CONFIG_PATH=$(dirname "$(find "$work/prefix" -name pushmesh.pc)")
  export PKG_CONFIG_PATH
  cargo build -q
  [[ $(ldd "$CARGO_TARGET_DIR/debug/user") == *libpushmesh.so* ]] || fail "pkg-config was not asked"
  exchange "the crates, with an installed library" cargo run -q
)
PUSHMESH_LIB_DIR=$root/build/portable/lib exchange "the crates, with the tarball" cargo run -q
refused "must be an absolute path that has libpushmesh.so" "PUSHMESH_LIB_DIR=$work"
refused "it takes 1 or 0" PUSHMESH_VENDORED=perhaps

# The build must choose the source by itself, unless this machine has the library installed.
! pkg-config --exists pushmesh || export PUSHMESH_VENDORED=' True'
exchange_alone "the crates, from source"

# A repository of the working tree, since the checkout may have changes or no history.
mkdir "$work/repository"
cd "$root"
git ls-files -z --cached --others --exclude-standard |
  tar -c --null --ignore-failed-read -T - | tar -x -C "$work/repository"
cd "$work/repository"
git init -q
git add -A
git -c user.name=test -c user.email=test@example.invalid -c commit.gpgsign=false commit -qm test
# Cargo keeps clones in its home. This one shares only the registry and the settings.
home=${CARGO_HOME:-$HOME/.cargo}
export CARGO_HOME=$work/home
mkdir "$CARGO_HOME"
ln -s "$home/registry" "$home/config.toml" "$CARGO_HOME"
new_project "pushmesh = { git = \"file://$work/repository\", default-features = false }"
exchange_alone "a git URL, from source"
