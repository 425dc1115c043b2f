import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_serving_sample():
    sample = re.search(r"```python\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.S)[1]
    names = {}
    exec(sample, names)
    # The one token of sequence "b" can only attend to itself.
    own_value = names["v"][100].repeat_interleave(4, 0)
    assert (names["out"][100] - own_value).abs().max() < own_value.abs().max() / 15
    assert names["cache"].free_pages == 63


def test_the_hand_written_example(capsys):
    runpy.run_path(str(ROOT / "examples/hand_written.py"))
    printed = capsys.readouterr().out
    assert "1 of 1 attention sites fused" in printed
    assert float(printed.split()[-1]) > 0.997
