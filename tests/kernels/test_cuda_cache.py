"""The disk cache of CUDA kernels. NVRTC needs no GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from fa_kernels.runtime import cuda_launch as launch
from fa_kernels.runtime import nvrtc as build
from fa_kernels.runtime.builds import BuildError, first_that_builds

SOURCE = 'extern "C" __global__ void tiny_kernel(int* x) { *x = VALUE; }'


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """The programs that NVRTC was given."""
    programs, compile_now = [], build._compile
    sources = {"types.cuh": build.sources()["types.cuh"], "tiny.cu": SOURCE}
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(build, "sources", lambda: sources)
    monkeypatch.setattr(build, "_compile", lambda *a: programs.append(a) or compile_now(*a))
    return programs


def cubin(value=1, capability=90):
    return build.cubin("tiny", {"VALUE": value}, capability)


def test_the_key_covers_constants_gpu_and_source(compiled):
    built = [cubin(), cubin(), cubin(2), cubin(capability=89)]
    build.sources()["tiny.cu"] = SOURCE.replace("=", "+=")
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
        return first_that_builds("quant", None, {"cuda": cubin, "triton": bytes}, strict=True)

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
        build.cubin("tiny", {}, 90)


@pytest.mark.parametrize(
    ("status", "is_build_error"), [("INVALID_IMAGE", True), ("ILLEGAL_ADDRESS", False)]
)
def test_an_earlier_kernels_fault_is_no_failure_to_build(status, is_build_error):
    from cuda.bindings import driver

    with pytest.raises(RuntimeError, match=status) as raised:
        launch._checked((getattr(driver.CUresult, f"CUDA_ERROR_{status}"), None))
    assert isinstance(raised.value, BuildError) == is_build_error
