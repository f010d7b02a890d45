import miopen_py as mi
import toys
from command_line import data, invoke
from toys import Axpy, solver


def test_the_page_gives_picks_and_gains_and_keeps_text_as_text():
    def complain(*operands):
        raise ValueError("<img src=x>")

    solvers = solver("Default", 0.9, ms=4), solver("<b>Quick", ms=1), solver("Faulty", body=complain)
    page = mi.tune([Axpy(1), Axpy(2)], toys.handle(*solvers)).html()
    assert page.count("&lt;b&gt;Quick") == page.count("&lt;img src=x&gt;") == 2
    assert page.count("4.00x") == 4  # in the table and in the chart
    assert "<b>" not in page and "<img" not in page


def test_the_command_writes_the_page_and_checks_its_place_first(tmp_path):
    key = mi.ConvProblem(n=1, c=8, k=8, size=(8, 8), filter=1).key
    assert "cannot write" in invoke("tune", key, "--html", tmp_path / "absent" / "page.html", status=1).stderr
    (report,) = data("tune", key, "--html", tmp_path / "page.html")
    assert report["measurements"] > 0
    assert report["tuned"]["solver"] in (tmp_path / "page.html").read_text()
