"""Building CUDA kernels, and their disk cache. NVRTC needs no GPU."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from fa_kernels.runtime import builds, cuda_launch
from fa_kernels.runtime import nvrtc as build
from fa_kernels.runtime.builds import BuildError

SOURCE = """#include "outer.cuh"
extern "C" __global__ void tiny_kernel(int* x) { *x = VALUE + OFFSET; }"""


@pytest.fixture
def sources(monkeypatch):
    files = {"common/cuda/types.cuh": build.read("common/cuda/types.cuh"), "tiny.cu": SOURCE}
    files |= {"outer.cuh": '#include "inner.cuh"', "inner.cuh": "#define OFFSET 0", "other.cuh": ""}
    monkeypatch.setattr(build, "read", files.get)
    return files


@pytest.fixture
def compiled(sources, tmp_path, monkeypatch):
    """The programs that NVRTC was given."""
    programs, compile_now = [], build._compile
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(build, "_compile", lambda *a: programs.append(a) or compile_now(*a))
    return programs


def cubin(value=1, capability=90):
    return build.cubin("tiny.cu", {"VALUE": value}, capability)


def test_the_key_covers_only_the_headers_that_are_included(compiled, sources):
    first = cubin()
    sources["other.cuh"] = "// changed"
    assert cubin() == first and len(compiled) == 1
    sources["inner.cuh"] = "#define OFFSET 1"
    assert cubin() != first


@pytest.mark.parametrize(
    ("fields", "is_understood"),
    [
        ("int a;\n  const float* b;\n  i64 c[3];\n  float d, e;", True),
        ("int a;\n  Wide<2> b;\n  int c;\n  i64 d;", False),
        ("i64 a;\n  int b; int c, d;", False),
        ("int a;\n  alignas(8) int b;", False),
    ],
)
@pytest.mark.usefixtures("compiled")
def test_params_that_the_host_would_pack_wrongly_do_not_build(fields, is_understood, sources):
    name = f"{len(fields)}.cu"
    sources[name] = f"template <int N> using Wide = int[N];\nstruct Params {{\n  {fields}\n}};"
    with contextlib.nullcontext() if is_understood else pytest.raises(BuildError, match="packs"):
        assert cuda_launch.cubin(name, {}, 90)


def test_the_key_covers_constants_gpu_and_source(compiled, sources):
    built = [cubin(), cubin(), cubin(2), cubin(capability=89)]
    sources["tiny.cu"] = SOURCE.replace("x =", "x +=")
    assert len({*built, cubin()}) == len(compiled) == 4


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda x: x[:-9], lambda x: x[:99] + b"?" + x[100:]]
)
def test_a_damaged_entry_is_built_again(compiled, damage, caplog):
    whole = cubin()
    (entry,) = build.cache_folder().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cubin() == cubin() == whole
    assert len(compiled) == 2
    assert caplog.text.count("damaged kernels") == 1


@pytest.mark.usefixtures("compiled")
def test_builders_that_race_leave_one_whole_entry():
    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(cubin, [1] * 8))) == 1
    (entry,) = build.cache_folder().iterdir()
    assert entry.read_bytes().endswith(cubin())


@pytest.mark.usefixtures("compiled")
def test_a_folder_that_cannot_be_written_gives_one_warning(caplog):
    build.cache_folder().write_text("a file is in the way")
    assert cubin() == cubin()
    assert caplog.text.count("cannot write to") == 1


@pytest.mark.usefixtures("compiled")
def test_under_strict_both_faults_are_errors():
    def strictly():
        with builds.strictly(True):
            return cubin()

    build.cache_folder().write_text("a file is in the way")
    with pytest.raises(BuildError, match="cannot write to"):
        strictly()
    build.cache_folder().unlink()
    whole = strictly()
    next(build.cache_folder().iterdir()).write_bytes(b"damaged")
    with pytest.raises(BuildError, match="damaged kernels"):
        strictly()
    assert strictly() == whole


@pytest.mark.usefixtures("compiled")
def test_an_error_carries_the_compilers_message():
    with pytest.raises(BuildError, match='"VALUE" is undefined'):
        build.cubin("tiny.cu", {}, 90)


@pytest.mark.parametrize(
    ("status", "is_build_error"), [("INVALID_IMAGE", True), ("ILLEGAL_ADDRESS", False)]
)
def test_an_earlier_kernels_fault_is_no_failure_to_build(status, is_build_error):
    from cuda.bindings import driver

    with pytest.raises(RuntimeError, match=status) as raised:
        cuda_launch._checked((getattr(driver.CUresult, f"CUDA_ERROR_{status}"), None))
    assert isinstance(raised.value, BuildError) == is_build_error
