from pathlib import Path

from scripts.dashboards.boards import render_all

for name, text in render_all().items():
    (Path(__file__).parents[2] / "charts/layerwise/dashboards" / name).write_text(text)
