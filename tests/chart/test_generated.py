import tomllib

import pytest
from ruamel.yaml import YAML

from tests.chart.generate import CHART, FILES, ROOT


@pytest.mark.parametrize("name", FILES)
def test_generated_file_is_current(name):
    assert (ROOT / name).read_text() == FILES[name](), "run: python -m tests.chart.generate"


def test_chart_asks_for_the_tag_that_the_images_get():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert YAML(typ="safe").load(CHART / "Chart.yaml")["appVersion"] == project["version"]
