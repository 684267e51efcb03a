#!/usr/bin/env bash
# Builds the examples as a new Maven project outside the checkout, which depends on the jar, and runs
# them as jobs.
#
#   test_package.sh JAR PUSHMESH_COMMAND MAVEN_REPOSITORY
set -euo pipefail
jar=$(realpath "$1") pushmesh=$(realpath "$2") repository=$(realpath "$3")
root=$(realpath "$(dirname "$0")/../..")
version=$(<"$root/VERSION")

project=$(mktemp -d)
trap 'rm -rf "$project"' EXIT
cd "$project"
mkdir -p src/main/java tmp
cp "$root"/examples/java/*.java src/main/java

# The plugins' versions are the binding's, so that nothing more is downloaded.
plugin() {
  echo "<plugin>$(grep -A1 "<artifactId>maven-$1-plugin<" "$root/bindings/java/pom.xml")</plugin>"
}
cat >pom.xml <<POM
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>example</groupId><artifactId>example</artifactId><version>1</version>
  <properties><maven.compiler.release>17</maven.compiler.release></properties>
  <dependencies>
    <dependency>
      <groupId>io.pushmesh</groupId><artifactId>pushmesh</artifactId><version>$version</version>
    </dependency>
  </dependencies>
  <build><plugins>$(plugin resources)$(plugin compiler)</plugins></build>
</project>
POM

# As docs/guides/install.md says. The coordinates come from the POM inside the jar.
rm -rf "$repository/io/pushmesh"
maven=(mvn -B -q "-Dmaven.repo.local=$repository")
(cd tmp && "${maven[@]}" org.apache.maven.plugins:maven-install-plugin:3.2.0:install-file "-Dfile=$jar")
"${maven[@]}" compile
installed=$repository/io/pushmesh/pushmesh/$version/pushmesh-$version.jar

expect() {
  if ! grep -qF -- "$1" <<<"$2"; then
    printf 'expected "%s" in:\n%s\n' "$1" "$2" >&2
    exit 1
  fi
}

java=(java -XX:TieredStopAtLevel=1 -Djava.io.tmpdir=tmp)
exchange=("${java[@]}" -cp "target/classes:$installed" ExchangeExample)
output=$(timeout 120 "$pushmesh" run -w 2 -s 1 --serve "${exchange[*]@Q}" -- "${exchange[@]}")
expect "[0.0, 1.0, 2.0] squared is [0.0, 1.0, 4.0]" "$output"
expect "[10.0, 11.0, 12.0] squared is [100.0, 121.0, 144.0]" "$output"

output=$(timeout 120 "$pushmesh" run -w 2 -- "${java[@]}" -cp target/classes \
  --module-path "$installed" --add-modules io.pushmesh AllreduceExample)
expect "worker 0 has the mean [0.5, 1.0, 15.0]" "$output"
expect "worker 1 has the mean [0.5, 1.0, 15.0]" "$output"

rmdir tmp # The unpacked libraries are gone.

contents=$(jar --list --file "$jar")
expect META-INF/LICENSE "$contents"
expect META-INF/licenses/libzmq "$contents"
if grep -E 'libibverbs|libcuda' <<<"$contents"; then
  echo "the jar must not bundle those" >&2
  exit 1
fi
echo "a new Maven project ran both examples from $(basename "$jar")"
