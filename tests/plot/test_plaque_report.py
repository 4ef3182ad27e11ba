import re
import weakref

import pytest

from skexpert import PlaqueDetector, plot
from skexpert.datasets import make_plaques
from skexpert.plaques import BrainAnalysis, analyze_brain

pytest.importorskip("matplotlib")

MARKUP = '<script>"{{ 1 }}&'


def test_report_escapes_all_text(tmp_path):
    volume = make_plaques((16, 64, 64), density=900, empty_space=False, random_state=0)[0]
    volume = volume.replace(channel_names=[MARKUP])
    analysis = analyze_brain(volume, PlaqueDetector(threshold=0.5), name=MARKUP)
    failed = BrainAnalysis("b", metadata={MARKUP: MARKUP}, error_message=MARKUP)
    plot.write_plaque_report(tmp_path / "r.html", [analysis, failed], settings={MARKUP: MARKUP})
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "<script" not in page
    assert page.count("&lt;script&gt;&#34;{{ 1 }}&amp;") == 8
    assert f'style="--bar:100%">{len(analysis.plaques)}</td>' in page
    assert re.findall(r'src="data:image/(\w+)', page) == ["jpeg", "png"]


def test_report_releases_each_analysis_before_the_next(tmp_path):
    live_analyses = weakref.WeakSet()

    def make_analysis(name):
        assert not live_analyses
        live_analyses.add(analysis := BrainAnalysis(name))
        return analysis

    plot.write_plaque_report(tmp_path / "r.html", map(make_analysis, ["first", "second"]))
    assert "<h2>second</h2>" in (tmp_path / "r.html").read_text("utf-8")


def test_report_rejects_other_extensions(tmp_path):
    with pytest.raises(ValueError, match=r"must end in \.html"):
        plot.write_plaque_report(tmp_path / "r.pdf", [BrainAnalysis("a")])
