import pytest

from support.compiling import PLAN


@pytest.fixture(autouse=True)
def _plans_for_hopper(_fresh_inference, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "1")
    for name, setting in (PLAN | {"strict": "1"}).items():
        monkeypatch.setenv(f"FA_FUSED_{name.upper()}", setting)
