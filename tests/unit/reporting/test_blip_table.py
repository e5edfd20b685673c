"""The table of suites/papers/blip.yaml."""

from support import suites
from support.workspace import read_report_table


def test_published_row_is_marked_and_each_dataset_has_its_own_top_k(cli):
    path = suites.SUITES / "papers/blip.yaml"
    plan = suites.plan_suite(path)
    plan.store.create()
    top_k = {t.record.dataset: t.record.config["test.rerank"] for t in plan.trials if t.members}
    assert top_k == {"coco": 256, "flickr30k": 128}
    cli("report", path)
    published, measured = read_report_table("blip", "reports/blip")
    assert (published["COCO: t2i R@1"], published["Flickr30K: i2t R@1"]) == ("64.5", "96.9")
    assert published["Source"].startswith("published") and measured["COCO: t2i R@1"] == "missing"
