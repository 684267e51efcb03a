# shellcheck shell=bash
# The tools that build packages, in build/dist-venv.
probe_dist() {
  need_python
  need dpkg-shlibdeps dpkg-dev has dpkg-shlibdeps
}

provide_dist() { provide_venv build/dist-venv packaging/requirements-dist.txt; }
