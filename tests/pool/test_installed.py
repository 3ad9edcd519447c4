"""The installed library, as a user's build sees it."""

import re

import pytest
from support.harness import PREFIX, ROOT

from pool.rig import PROGRAMS, build, output, pkg_config

SHARED, STATIC = PREFIX / "lib/liballot.so", PREFIX / "lib/liballot.a"
GUIDE = (ROOT / "docs/pool.md").read_text()


@pytest.fixture(autouse=True)
def _plain_build():
    if re.search(r"__[at]san_", output("nm", "--dynamic", SHARED)):
        pytest.skip("checks the library as shipped, not a sanitizer build")


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", GUIDE, re.DOTALL | re.MULTILINE)


def declared_functions():
    headers = "".join(header.read_text() for header in (PREFIX / "include/allot").glob("*.h"))
    return set(re.findall(r"^(?!typedef)\w[^(\n]*\b(allot_\w+)\(", headers, re.MULTILINE))


def defined_symbols(*arguments):
    lines = output("nm", "--extern-only", "--defined-only", *arguments).splitlines()
    return {fields[2] for fields in map(str.split, lines) if len(fields) == 3}


@pytest.mark.parametrize("compiler", ["cc -x c -std=c11 -pedantic", "c++ -x c++ -std=c++11 -pedantic"])
@pytest.mark.parametrize("linkage", ["shared", "static"])
def test_the_first_example_builds_and_runs(bed, tmp_path, compiler, linkage):
    source, program = tmp_path / "first.txt", tmp_path / "first"
    source.write_text(blocks("c")[0])
    static = ["-l:liballot.a", "-Wl,--as-needed", *pkg_config("--static", "--libs", "allot")]
    build(compiler, source, program, *(static if linkage == "static" else []))
    assert ("liballot.so" in output("readelf", "--dynamic", program)) == (linkage == "shared")
    assert bed.run(program, env={"ALLOT_NUM_THREADS": 3}).stdout == "998001, on up to 3 threads\n"


def test_the_guides_other_examples_compile_or_come_from_the_interpreter(tmp_path):
    interpreter = (ROOT / "examples/interpreter.c").read_text()
    excerpts = [block for block in blocks("c") if block in interpreter]
    assert excerpts
    source = tmp_path / "guide.c"
    source.write_text("".join(block for block in blocks("c") if block not in excerpts))
    build("cc -Wno-error=unused-parameter -Wno-unused-parameter", source, tmp_path / "guide")


def test_the_guides_adapter_examples_are_those_that_the_tests_run():
    sources = "".join(source.read_text() for source in (ROOT / "tests/pool").glob("*/*.cpp"))
    lines = [line for block in blocks("cpp") for line in block.splitlines() if line]
    assert lines
    assert [line for line in lines if line not in sources] == []


def test_the_libraries_export_the_declared_functions_and_nothing_else():
    functions = declared_functions()
    assert {"allot_join", "allot_for", "allot_submit"} <= functions
    added = {"allot_is_guest", "allot_loading", "allot_update"}
    assert defined_symbols("--dynamic", SHARED) == {"ALLOT_0.1", "ALLOT_0.2"} | {
        f"{name}@@ALLOT_{'0.2' if name in added else '0.1'}" for name in functions
    }
    assert defined_symbols(STATIC) == functions


def test_the_man_page_names_every_function():
    page = (ROOT / "docs/man/liballot.3.scd").read_text().replace("\\_", "_")
    assert declared_functions() <= set(re.findall(r"allot_\w+", page))


def test_the_library_has_at_most_128_kib_of_text():
    """`size` counts all that is read-only: code, constants, symbols and unwind tables."""
    text = int(output("size", SHARED).splitlines()[1].split()[0])
    assert 0 < text <= 128 * 1024


def test_every_function_can_be_unwound():
    """Profilers and backtrace() read .eh_frame, which stripping keeps, and not .debug_frame."""
    frames = output("readelf", "--debug-dump=frames", SHARED).partition("of the .eh_frame section")[2]
    starts = re.findall(r"FDE .* pc=(\w+)\.\.", frames.partition("Contents of")[0])
    # The compiler's start-up stubs have no table, and no size either.
    functions = dict(
        re.findall(r"^(\w+) \w+ [tT] (\S+)$", output("nm", "--print-size", SHARED), re.MULTILINE)
    )
    assert "allot_join" in functions.values()
    assert [name for start, name in functions.items() if start not in starts] == []


def test_a_live_pool_survives_dlclose(bed):
    result = bed.run(PROGRAMS / "unload", SHARED, env={"ALLOT_NUM_THREADS": 2})
    assert (result.returncode, result.stdout) == (0, "2 tasks ran\n")
