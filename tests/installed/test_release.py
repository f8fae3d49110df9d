"""What an install holds, and the C example through pkg-config."""

import re

from conftest import ROOT

VERSION = re.search(r"project\(kernjit VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[1]


def pkg_config(run, prefix, *flags):
    return run("pkg-config", *flags, "kernjit", PKG_CONFIG_PATH=prefix / "lib/pkgconfig").split()


def test_one_version_everywhere(run, prefix):
    assert run(prefix / "bin/kernjit", "--version").split() == [VERSION]
    assert pkg_config(run, prefix, "--modversion") == [VERSION]
    macros = "#include <jit/version.h>\nKERNJIT_VERSION_MAJOR KERNJIT_VERSION_MINOR KERNJIT_VERSION_PATCH"
    assert run("cc", "-E", "-P", f"-I{prefix}/include", "-", stdin=macros).split() == VERSION.split(".")
    soname = f"[libkernjit.so.{VERSION.rpartition('.')[0]}]"
    assert soname in run("readelf", "--dynamic", prefix / "lib/libkernjit.so")
    assert f"\n## {VERSION}\n" in (ROOT / "CHANGELOG.md").read_text()


def test_licence(prefix):
    assert (prefix / "share/doc/kernjit/LICENSE").read_text() == (ROOT / "LICENSE").read_text()


def test_exports_every_c_function(run, prefix):
    declared = re.findall(r"\b(kernjit_\w+)\(", (prefix / "include/jit/c_api.h").read_text())
    exported = run("nm", "--dynamic", "--defined-only", "--just-symbols", prefix / "lib/libkernjit.so")
    assert {name for name in exported.split() if "3jit" not in name} == set(declared)


def test_c_example(run, prefix):
    flags = ["-Wall", "-Wextra", "-Wpedantic", "-Werror", *pkg_config(run, prefix, "--cflags", "--libs")]
    run("cc", "-std=c99", "-fsyntax-only", "-xc", "-", *flags, stdin="#include <jit/c_api.h>")
    run("cc", "-std=c11", ROOT / "examples/from_c.c", "-o", "from_c", *flags)
    assert run("./from_c", LD_LIBRARY_PATH=prefix / "lib").splitlines() == [
        f"kernjit {VERSION}",
        "scale 1, codes 6e f6 7e 00",
        "scale 2, codes 7e 76 00 00",
    ]
