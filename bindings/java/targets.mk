# The Java binding. SWIG and CMake make its JNI half, and Maven the jar.

JAVA_BUILD := build/java
JAVA_REPOSITORY := $(CURDIR)/$(JAVA_BUILD)/repository
JAVA_ARTIFACT = $(JAVA_BUILD)/target/pushmesh-$(VERSION)
JAVA_FORMAT_VERSION := 1.28.0
JAVA_FORMAT := $(JAVA_BUILD)/google-java-format-$(JAVA_FORMAT_VERSION)-all-deps.jar

# These runs are too short for the optimizing compiler to pay.
JAVA_QUICK := -XX:TieredStopAtLevel=1 -XX:+UseSerialGC
JAVAC := javac $(addprefix -J,$(JAVA_QUICK)) --release 17 -encoding UTF-8
MAVEN = MAVEN_OPTS="$(JAVA_QUICK) $$MAVEN_OPTS" mvn -B --no-transfer-progress \
  -f bindings/java/pom.xml "-Dmaven.repo.local=$(JAVA_REPOSITORY)" -Drevision=$(VERSION) \
  -Dmaven.compiler.failOnWarning=$(if $(filter ON,$(WERROR)),true,false)

.PHONY: java-sources java-native java-package dist-java test-java lint-java format-java \
        java-cuda-double conformance-java bench-java

dist: dist-java
suites: test-java
lint: lint-java
format: format-java

java-sources:
	@$(SETUP) build java
	cmake -S bindings/java -B $(JAVA_BUILD)/jni -G Ninja --log-level=WARNING \
	  -DPUSHMESH_WERROR=$(WERROR) -DPUSHMESH_LIBRARY="$(CURDIR)/$(PORTABLE)/lib/libpushmesh.so" \
	  -DPUSHMESH_SWIG_PYTHON="$(CURDIR)/build/swig-venv/bin/python"
	$(BUILD) $(JAVA_BUILD)/jni --target native_wrap.c

java-native: portable java-sources
	$(BUILD) $(JAVA_BUILD)/jni
	bindings/java/stage.sh $(PORTABLE) $(JAVA_BUILD)/jni/libpushmesh_jni.so $(JAVA_BUILD)/resources
	rm -rf $(JAVA_BUILD)/target/classes/io/pushmesh/native

java-package: java-native
	$(MAVEN) -q -Dmaven.test.skip package

dist-java: java-native
	$(MAVEN) -q -Dmaven.test.skip -Pdist package
	cp $(addprefix $(JAVA_ARTIFACT),.jar .pom -sources.jar -javadoc.jar) dist

java-cuda-double:
	@$(SETUP) build gtest cuda
	$(CONFIGURE) -B $(RELEASE) -DPUSHMESH_TESTS=ON
	$(BUILD) $(RELEASE) --target cuda_double

test-java: java-cuda-double java-package
	$(MAVEN) test
	MAVEN_OPTS="$(JAVA_QUICK) $$MAVEN_OPTS" \
	  bindings/java/test_package.sh $(JAVA_ARTIFACT).jar $(PORTABLE)/bin/pushmesh "$(JAVA_REPOSITORY)"

# java_program(NAME, SOURCES, CLASS AND FLAGS): makes the script build/NAME/java.
define java_program
rm -rf $(JAVA_BUILD)/$(1)
mkdir -p $(JAVA_BUILD)/$(1) build/$(1)
cp $(JAVA_ARTIFACT).jar $(JAVA_BUILD)/$(1)/pushmesh.jar
$(JAVAC) -cp $(JAVA_ARTIFACT).jar -d $(JAVA_BUILD)/$(1) $(2)
printf '#!/bin/sh\nhere="%s"\nexec java -cp "$$here:$$here/pushmesh.jar" %s "$$@"\n' \
  "$(CURDIR)/$(JAVA_BUILD)/$(1)" "$(3)" >build/$(1)/java
chmod +x build/$(1)/java
endef

conformance-java: java-package
	$(call java_program,conformance,tests/conformance/java/*.java,$(JAVA_QUICK) Driver)

bench-java: java-package
	$(call java_program,bench,tests/bench/java/*.java,RoundTrip)

$(JAVA_FORMAT):
	@$(SETUP) java
	$(MAVEN) -q org.apache.maven.plugins:maven-dependency-plugin:3.11.0:copy \
	  -Dartifact=com.google.googlejavaformat:google-java-format:$(JAVA_FORMAT_VERSION):jar:all-deps \
	  "-DoutputDirectory=$(CURDIR)/$(JAVA_BUILD)"

# Maven checks the unit tests in the same way when it compiles them.
lint-java: java-sources $(JAVA_FORMAT)
	@java $(JAVA_QUICK) -jar $(JAVA_FORMAT) --dry-run --set-exit-if-changed $(call files,'*.java')
	@$(JAVAC) -Xlint:all -Xdoclint:all/protected,-missing -Werror -d $(JAVA_BUILD)/lint \
	  $(JAVA_BUILD)/jni/generated/io/pushmesh/*.java \
	  $(call files,'*.java' ':!*/src/test/*' ':!*/module-info.java')

format-java: $(JAVA_FORMAT)
	@java $(JAVA_QUICK) -jar $(JAVA_FORMAT) --replace $(call files,'*.java')
