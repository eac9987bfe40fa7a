import pytest

from tests.runners.earlyexit.samples import write_csv


@pytest.mark.parametrize("positive", ["2,0", "[0,2]"])
def test_plan_shows_the_labels_that_are_blocked(lab, positive):
    path = write_csv(
        lab.directory / "a.csv", [(f"message {i}", i % 3) for i in range(1500)], ("tweet", "class")
    )
    output = lab.ok("plan", "earlyexit-small", "--data", path, "--set", f"data.positive={positive}")
    assert '"block":"0 or 2"' in output and '"safe":"1"' in output
