"""A program written against the last release keeps working.

released.txt is what `python -m support.surface` printed for that release.
"""

from pathlib import Path

import pytest

pytest.importorskip("transformers")

from support.surface import surface


def test_no_public_name_argument_setting_or_flag_is_lost():
    released = Path(__file__).with_name("released.txt").read_text().splitlines()
    assert len(released) > 200
    assert set(released) - set(surface()) == set()


def test_compile_generation_keeps_its_module():
    from fa_fused import hf
    from fa_fused.hf.generation import compile_generation

    assert compile_generation is hf.compile_generation
