"""The blocks of C, C++, Java and Rust, and the commands that build and run them."""

from pathlib import Path
from xml.etree import ElementTree

import pytest

from manual import ROOT

PREFIX = ROOT / "build/portable"
VERSION = (ROOT / "VERSION").read_text().strip()


@pytest.fixture
def java(monkeypatch):
    monkeypatch.setenv("CLASSPATH", str(ROOT / f"build/java/target/pushmesh-{VERSION}.jar"))
    # These runs are too short for the optimizing compiler to pay.
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")


def test_install_c(blocks, shell):
    [script] = blocks
    output = shell(script, CLONE=ROOT, PREFIX=PREFIX)
    assert output.count("4 squared is 16") == 2
    assert "1 2 3 11 squared are 1 4 9 121" in output


def test_c_and_cpp(blocks, scaffold, shell):
    program, pkg_config, cmake_lists, *fragments = blocks
    Path("app.c").write_text(program)
    Path("CMakeLists.txt").write_text(cmake_lists)
    scaffold("app.cc", fragments)

    shell(pkg_config, PREFIX=PREFIX)
    shell('cmake -B out -DCMAKE_PREFIX_PATH="$PREFIX" && cmake --build out', PREFIX=PREFIX)
    for built in ("./app", "out/app"):
        assert shell(f"pushmesh run -w 2 -- {built}").count("2 4 6 8") == 2
    output = shell("pushmesh run -w 1 -s 1 -- ./app-cc", PUSHMESH_INTERFACE="lo")
    assert "the sum in float16 is 0x3c00" in output
    assert "a row has moved to -0.05" in output
    assert "decode has read 11" in output
    assert Path("snapshots/epoch1/manifest").exists()


def test_c_streams(blocks, scaffold, shell):
    scaffold("streams.c", blocks)
    flags = "-std=c99 -Wall -Wextra -Werror -fsyntax-only"
    assert shell(f'cc {flags} -I"$PREFIX/include" streams.c', PREFIX=PREFIX) == ""


def test_java_dependency(blocks):
    [dependency] = map(ElementTree.fromstring, blocks)
    pom = ElementTree.parse(ROOT / "bindings/java/pom.xml")
    for tag in ("groupId", "artifactId"):
        assert dependency.findtext(tag) == pom.findtext("{*}" + tag)


@pytest.mark.usefixtures("java")
def test_install_java(blocks, shell, monkeypatch):
    [script] = blocks
    monkeypatch.delenv("CLASSPATH")
    Path("dist").symlink_to(ROOT / "build/java/target")
    output = shell(script, CLONE=Path.cwd(), VERSION=VERSION)
    assert "[10.0, 11.0, 12.0] squared is [100.0, 121.0, 144.0]" in output
    assert output.count("has the mean [0.5, 1.0, 15.0]") == 2


@pytest.mark.usefixtures("java")
def test_java_fragments(blocks, scaffold, shell):
    scaffold("Fragments.java", blocks)
    assert "pong" in shell("java Fragments.java ping")
    output = shell("pushmesh run -w 1 -s 1 -- java Fragments.java")
    assert "the losses are [5.0]" in output
    assert "a row has moved to -0.05" in output
    assert Path("snapshots/epoch-1/manifest").exists()


def test_rust_examples(blocks, shell):
    [script] = blocks
    output = shell(script)
    assert "[2.0, 3.0, 4.0, 5.0] squared is [4.0, 9.0, 16.0, 25.0]" in output
    assert output.count("the mean goes from 2.0 to 100001.0") == 3


@pytest.mark.usefixtures("java")
def test_read_examples(blocks, shell):
    [script] = blocks
    output = shell(script, PUSHMESH_INTERFACE="lo")
    assert output.count("the pages hold 11.0 and 3.0") == 3


def test_rust_calls(blocks, scaffold, shell):
    scaffold("calls.rs", blocks)
    crate = "--extern pushmesh=build/rust/debug/libpushmesh.rlib -L build/rust/debug/deps"
    library = "-L build/release/lib -C link-arg=-Wl,-rpath,build/release/lib"
    shell(f"rustc --edition 2024 {crate} {library} calls.rs")
    assert shell("pushmesh run -w 2 -- ./calls").count("make [8.0]") == 2
