"""Pictures, and the JSON that they are drawn from. The C++ tests write the same fixture."""

import html
import itertools
import json
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.text import Text

from thalweg import Surface, plot
from thalweg.plane import Marker, Profile
from thalweg.plot import _bands, _labels

FIXTURES = Path(__file__).parents[1] / "fixtures"
FIXTURE = FIXTURES / "surface-v1.json"

# Hovers over the cell at (5, 2), drags a box to zoom, and writes what it saw into the page.
PROBE = """<script>
const plot = document.getElementById("plot-0"), seen = {};
const pause = () => new Promise(done => setTimeout(done, 500));
function mouse(type, x, y, target) {
  const area = plot.querySelector(".nsewdrag"), box = area.getBoundingClientRect();
  const {xaxis, yaxis} = plot._fullLayout;
  const place = {clientX: box.left + xaxis.l2p(x), clientY: box.top + yaxis.l2p(y)};
  (target || area).dispatchEvent(new MouseEvent(type, {...place, bubbles: true, buttons: 1}));
}
window.onload = async () => {
  await pause();
  seen.labels = [...plot.querySelectorAll(".annotation-text")].map(label => label.textContent);
  seen.scales = [plot._fullLayout.xaxis._m, -plot._fullLayout.yaxis._m];
  mouse("mousemove", 5, 2);
  await pause();
  seen.hover = plot.querySelector(".hovertext").textContent;
  mouse("mousedown", 0, 0); mouse("mousemove", 5, 4, document); mouse("mouseup", 5, 4, document);
  await pause();
  seen.range = plot._fullLayout.xaxis.range;
  seen.fetched = performance.getEntriesByType("resource").length;
  document.body.innerHTML = "<pre id=seen></pre>";
  document.getElementById("seen").textContent = JSON.stringify(seen);
};
</script>"""

# Counts the 3-D view's coloured pixels, drags it, chooses the other metric, and counts again.
PROBE_3D = """<script>
const plot = [...document.querySelectorAll(".js-plotly-plot")].find(one => one.layout.scene);
const seen = {titles: [], coloured: []}, pause = () => new Promise(done => setTimeout(done, 500));
async function look() {
  await pause();
  const image = new Image(), canvas = document.createElement("canvas"), pen = canvas.getContext("2d");
  const picture = plot._fullLayout.scene._scene.toImage("png");
  await new Promise(done => { image.onload = done; image.src = picture; });
  pen.drawImage(image, 0, 0, canvas.width, canvas.height);
  const pixels = pen.getImageData(0, 0, canvas.width, canvas.height).data;
  const coloured = pixels.filter((red, i) => i % 4 == 0 && Math.abs(red - pixels[i + 2]) > 15);
  seen.coloured.push(4 * coloured.length / pixels.length);
  seen.titles.push(plot._fullLayout.scene.zaxis.title.text);
}
function mouse(target, type, x, buttons) {
  const box = target.getBoundingClientRect(), place = {clientX: box.left + x, clientY: box.top + 150};
  target.dispatchEvent(new MouseEvent(type, {...place, bubbles: true, buttons}));
}
window.onload = async () => {
  await look();
  const scene = plot._fullLayout.scene._scene, before = scene.getCamera().eye.x, canvas = scene.glplot.canvas;
  mouse(canvas, "mousedown", 200, 1); await pause();
  mouse(canvas, "mousemove", 300, 1); await pause();
  mouse(canvas, "mouseup", 300, 0); await pause();
  seen.turned = Math.abs(scene.getCamera().eye.x - before) > 0.1;
  mouse(plot.querySelector(".updatemenu-header"), "click", 0, 0); await pause();
  mouse(plot.querySelectorAll(".updatemenu-dropdown-button")[1], "click", 0, 0);
  await look();
  document.body.innerHTML = "<pre id=seen></pre>";
  document.getElementById("seen").textContent = JSON.stringify(seen);
};
</script>"""


def texts(result, **style):
    root = ElementTree.fromstring(plot.render(result, "svg", **style))
    return [element.text for element in root.iter("{http://www.w3.org/2000/svg}text")]


def test_version_one_opens_and_python_writes_the_same(tmp_path):
    surface = Surface.load(FIXTURE)
    assert surface.values["loss"][4][0] == 42.25
    assert surface.masked == {"loss": 0, "holed": 1}
    assert surface.markers[2].label == '"é\\\n'
    surface.save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(FIXTURE.read_text())


def test_a_profile_opens_and_shows_its_barrier(tmp_path):
    profile = Profile.load(FIXTURES / "surface-profile-v1.json")
    assert "loss: barrier 1.5" in texts(profile)
    assert b"loss: barrier 1.5" in plot.render(profile, "html")
    profile.save(tmp_path / "again.json")
    assert Profile.load(tmp_path / "again.json").barrier == {"loss": 1.5}
    with pytest.raises(ValueError, match="holds a Profile"):
        Surface.load(tmp_path / "again.json")


def test_the_picture_shows_text_true_values_distances_and_masked_cells():
    found = texts(Surface.load(FIXTURE), title="$a_1$ <b>")
    for text in ["</script>", "$x$", '"é\\\\n', "$a_1$ <b>", "27 (plane: 2)", "5 off the plane"]:
        assert text in found
    assert "holed (1 of 25 cells not finite)" in found
    assert "distance from the plane" in found  # For the trajectory's first point, which has no label.


def test_scales_are_equal_and_crowded_labels_do_not_collide():
    surface = Surface.load(FIXTURE)
    values = {"loss": 1.0, "holed": 1.0}
    surface.markers += [Marker(f"point {i}", 1 + i / 99, 1, 1, False, None, values, values) for i in range(9)]
    figure = plot.figure(surface, metrics=["loss"])
    figure.draw_without_rendering()
    axes = figure.axes[0]
    assert axes.bbox.width / 10 == pytest.approx(axes.bbox.height / 8)
    boxes = [Text.get_window_extent(label) for label in axes.texts]
    assert len(boxes) >= 8
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


@given(st.integers(0, 999))
def test_placed_labels_are_inside_and_cover_no_marker(seed):
    random = np.random.default_rng(seed)
    points, sizes = random.uniform(0, 200, (9, 2)), random.uniform(10, 60, (9, 2))
    offsets = _labels.place(points, sizes, points, np.array([200.0, 200.0]))
    placed = [(p + o, s / 2) for p, o, s in zip(points, offsets, sizes, strict=True) if o is not None]
    assert len(placed) >= 5
    for centre, half in placed:
        assert (np.abs(centre - 100) <= 100 - half).all()
        assert (np.abs(points - centre) > half).any(axis=1).all()


@pytest.mark.parametrize("sign", [1, -1])
def test_bands_are_logarithmic_from_the_best_value_and_ignore_an_outlier(sign):
    bands = _bands.bands_of(sign * np.array([*np.linspace(-3, 1, 99), 1e30, np.nan]), maximize=sign < 0)
    assert bands.edges[0] == -3 * sign
    assert np.ptp(np.diff(np.log(sign * bands.edges[1:] + 3))) < 1e-9
    assert sign * bands.edges[-1] < 1


@pytest.mark.parametrize(
    "cells", [np.nan, 0, 5, [1, 1, 1, 1, 1 + 1e-15], [0, 5e-324, 0, 0, 0], [-1e308, 0, 1, np.inf, 1e308]]
)
@pytest.mark.filterwarnings("error")
def test_degenerate_metrics_are_drawn(cells):
    surface = Surface.load(FIXTURE)
    surface.values["loss"][:] = cells
    surface.markers = []
    assert any(text.startswith("loss") for text in texts(surface, metrics=["loss"]))
    assert b"loss" in plot.render(surface, "html", metrics=["loss"])


def test_formats_and_a_failed_save(tmp_path):
    surface = Surface.load(FIXTURE)
    for name, start in {"a.PNG": b"\x89PNG", "a.pdf": b"%PDF"}.items():
        surface.save(tmp_path / name, metrics=["loss"])
        assert (tmp_path / name).read_bytes().startswith(start)
    before = (tmp_path / "a.pdf").read_bytes()
    assert b"/Type3" not in before
    for style, error in [({"metrics": ["los"]}, "no metric 'los'"), ({"cap": {"loss": -1}}, "above 0")]:
        with pytest.raises(ValueError, match=error):
            surface.save(tmp_path / "a.pdf", **style)
    assert (tmp_path / "a.pdf").read_bytes() == before


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ('"version": 1', '"version": 2', "its version is 2"),
        ("thalweg-surface", "other", "not a saved surface"),
        ("[-2.5, 0, 2.5", "[0, 0, 2.5", "x must hold"),
        ("[6.25, 0, ", "[6.25, ", r"values\['loss'\]\[1\] has 4 entries"),
        ("[6.25, 0, ", '[6.25, "0", ', r"\[1\]\[1\] is '0'; it must be a number"),
        ('"distance": 5', '"distance": null', r"markers\[3\].distance is missing"),
        ('{"loss": 27', '{"lost": 27', r"markers\[3\].values has the metrics"),
        ('"holed": [', '"loss": [', "comes twice"),
        ("]}\n", "", "not valid JSON"),
    ],
)
def test_damaged_json_names_the_place(tmp_path, old, new, error):
    (tmp_path / "bad.json").write_text(FIXTURE.read_text().replace(old, new))
    with pytest.raises(ValueError, match=error):
        Surface.load(tmp_path / "bad.json")


needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium")


def seen_in_browser(surface, probe, folder):
    surface.save(page := folder / "page.html")
    page.write_bytes(page.read_bytes() + probe.encode())
    flags = ["--headless", "--no-sandbox", "--disable-background-networking"]
    flags += ["--use-angle=swiftshader", "--enable-unsafe-swiftshader"]  # WebGL, with no GPU.
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server", "--window-size=1400,1000"]
    flags += [f"--user-data-dir={folder / 'profile'}", "--virtual-time-budget=20000", "--dump-dom"]
    run = subprocess.run(["chromium", *flags, page.as_uri()], capture_output=True, timeout=120, check=True)
    return json.loads(html.unescape(re.search('<pre id="seen">(.*)</pre>', run.stdout.decode())[1]))


@needs_chromium
def test_the_page_hovers_and_zooms_offline(tmp_path):
    seen = seen_in_browser(Surface.load(FIXTURE), PROBE, tmp_path)
    assert seen["labels"][:2] == ["</script>0", "$x$9"]
    assert seen["labels"][3] == "above27 (plane: 2)5 off the plane"
    assert seen["scales"][0] == pytest.approx(seen["scales"][1])
    assert seen["hover"] == "29x 5, y 2"
    assert seen["range"] == pytest.approx([0, 5], abs=0.1)
    assert seen["fetched"] == 0


@needs_chromium
def test_the_3d_view_is_drawn_turns_and_changes_metric(tmp_path):
    seen = seen_in_browser(Surface.load(FIXTURE), PROBE_3D, tmp_path)
    assert seen["titles"] == ["loss", "holed"]
    assert min(seen["coloured"]) > 0.05
    assert seen["turned"]
