import json
import re

import material

import scoreguard


def test_the_report_leads_with_the_measured_verdict_and_loads_nothing(run):
    page, metrics = (
        (run / "report.html").read_text(),
        json.loads((run / "metrics.json").read_text()),
    )
    headline = re.search("<h1>(.*)</h1>", page)[1]
    caught, alarms = (float(number) / 100 for number in re.findall(r"([\d.]+)%", headline))
    attackers = metrics["methods"]["views"]["attackers"].values()
    rates = [each["detection_rate"]["rate"] for each in attackers]
    assert abs(caught - min(rate for rate in rates if rate is not None)) <= 0.005
    assert abs(alarms - metrics["methods"]["views"]["false_alarm_rate"]["rate"]) <= 0.0005
    addresses = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(addresses) == 4 + 3 * len(metrics["attacks"])
    assert all(address.startswith("data:image/") for address in addresses)


def test_names_stay_text(tmp_path):
    model = scoreguard.Classifier(
        material.network(), class_names=[f"<script>{i}" for i in range(10)]
    )
    model.name = "<img onerror=x>"
    scoreguard.fit(
        model, material.digits()[0][:80], attacks="fgsm", views=0, audit=False, out=tmp_path
    )
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert "<img onerror" not in page
