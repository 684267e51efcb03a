# shellcheck shell=bash
# The JDK and Maven, and SWIG in build/swig-venv.
has_jdk() { javac --release 17 -version; }

probe_java() {
  need_python
  local jdk=default-jdk-headless
  if is_release jammy; then
    jdk=openjdk-17-jdk-headless
  fi
  need "a JDK, 17 or later" "$jdk" has_jdk
  need Maven maven has mvn
}

provide_java() {
  mkdir -p build
  grep '^swig' packaging/requirements-lint.txt >build/requirements-swig.txt
  provide_venv build/swig-venv build/requirements-swig.txt
}
