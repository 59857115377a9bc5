from dataclasses import replace

import pytest

from torch_mlc.targets import toolkit
from torch_mlc.targets.description import find_target
from torch_mlc.targets.nvptx import assemble


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    def ship(*releases):
        (tmp_path / "bin").mkdir()
        for release in releases:
            chips = "'sm_90a'" + ",'sm_110a'" * release.startswith("13")
            path = tmp_path / f"bin/ptxas-{release}"
            path.write_text(f'#!/bin/sh\necho "release {release}, values: {chips}"\n')
            path.chmod(0o755)

    monkeypatch.setattr(toolkit, "_folder", lambda _: tmp_path)
    return ship


@pytest.mark.parametrize(
    ("releases", "chip", "cuda", "chosen"),
    [
        (["12.9", "13.4"], "sm_90a", 13, (13, 4)),
        (["12.9", "13.4"], "sm_90a", None, (13, 4)),
        (["12.9", "13.4"], "sm_90a", 12, (12, 9)),
        (["12.8", "13.1"], "sm_90a", 13, (12, 8)),
        (["12.8", "13.1"], "sm_110a", 13, (13, 1)),
        (["13.4"], "sm_90a", 13, (13, 4)),
        (["13.4"], "sm_90a", 12, None),
        (["12.8", "12.9"], "sm_110a", 13, None),
    ],
)
def test_the_choice_of_ptxas(shipped, releases, chip, cuda, chosen):
    shipped(*releases)
    found = toolkit.ptxas_for(chip, cuda)
    assert (found and found.release) == chosen


def test_with_no_fitting_ptxas_the_driver_gets_the_ptx(shipped):
    shipped("13.4")
    assert assemble("// PTX", replace(find_target("sm_90"), cuda=12)) == b"// PTX\0"
