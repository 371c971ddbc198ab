import json

import material
import numpy as np
import pytest
import torch

import scoreguard
from scoreguard import attacks
from scoreguard.detection.svm import Tuning
from scoreguard.errors import InputError
from scoreguard.scores.table import ScoreTable

IMAGES, LABELS = material.digits()
QUICK = {"attacks": "fgsm", "views": 0, "texture": False, "audit": False}


def table_of(out, *arguments, **options):
    guard = scoreguard.fit(*arguments, out=out, **{**QUICK, **options})
    return guard, ScoreTable.read(out / "scores.parquet")


def test_views_catches_far_more_than_the_papers_methods(run):
    metrics = json.loads((run / "metrics.json").read_text())
    rates = {name: method["detection_rate"]["rate"] for name, method in metrics["methods"].items()}
    assert rates["views"] > 0.9
    assert rates["views"] > max(rates["paper"], rates["margin"]) + 0.2
    assert 1 <= len(metrics["views"]) <= 4
    assert [round(255 * budget["epsilon"]) for budget in metrics["audit"]["budgets"]] == [2, 4, 8]


def test_no_source_image_is_in_two_parts_and_wrong_images_are_never_successes(run):
    table = ScoreTable.read(run / "scores.parquet")
    assert len(set(zip(table.source, table.part, strict=True))) == table.is_clean.sum() == 600
    assert table.is_clean[table.part == "calibration"].all()
    misled = table.logits[:, 0].argmax(axis=1) != table.label
    wrong = table.source[table.is_clean & misled]
    assert len(wrong)
    assert not np.isin(table.source[table.is_attacked & table.success], wrong).any()
    np.testing.assert_array_equal(table.success[table.is_attacked], misled[table.is_attacked])


def test_failed_attacks_are_reported_and_left_out_of_fitting(run, guard):
    table = ScoreTable.read(run / "scores.parquet")
    rows = table.attack == "fgsm-weak"
    reported = json.loads((run / "metrics.json").read_text())["attacks"]["fgsm-weak"]["yield"]
    assert 0.3 < reported["rate"] == table.success[rows].mean() < 0.7
    refitted = scoreguard.Detector.from_table(
        table[table.success], "views", 0.05, Tuning(), guard.detector.networks
    )
    np.testing.assert_allclose(refitted.calibration, guard.detector.calibration, atol=1e-4)


def test_duplicates_are_kept_once(tmp_path):
    guard, table = table_of(
        tmp_path, material.network(), np.concatenate([IMAGES[:80], IMAGES[:50]])
    )
    assert sorted(table.source[table.is_clean]) == list(range(80))
    assert guard.metrics["notices"] == ["Left out 50 exact duplicates."]


def test_without_labels_the_predictions_stand_in(tmp_path):
    _, table = table_of(tmp_path, material.network(), IMAGES[:80])
    predicted = material.logits_of(material.network(), IMAGES[:80]).argmax(axis=1)
    np.testing.assert_array_equal(table.label[table.is_clean], predicted)


def test_class_folders_are_matched_by_the_models_names_or_stop_the_run(tmp_path, files):
    words = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    names = [f"{words[label]}/{i}.png" for i, label in enumerate(LABELS[:100])]
    folder = material.write_pngs(tmp_path, IMAGES[:100], names)
    assert scoreguard.fit(files.model, folder, **QUICK).metrics["model"]["accuracy"] > 0.9
    with pytest.raises(InputError, match="class order is not the model's"):
        scoreguard.fit(material.network(), folder, **QUICK)


def test_too_few_images_are_refused_before_the_model_runs():
    with pytest.raises(InputError, match=r"at least 198 .* there are 150"):
        scoreguard.fit(lambda images: pytest.fail("the model ran"), IMAGES[:150], fpr=0.01)


def test_the_classifiers_training_images_get_a_notice(tmp_path):
    from scoreguard.pipeline.demo import digits

    table_of(tmp_path, material.network(), *(part[:200] for part in digits()))
    assert "training set" in (tmp_path / "report.html").read_text()


def test_own_attacks_share_the_part_of_their_originals(tmp_path):
    model = material.network()
    result = attacks.DDN(steps=12)(model, IMAGES[:200], LABELS[:200])
    order = np.random.default_rng(0).permutation(np.flatnonzero(result.success))
    guard, table = table_of(
        tmp_path,
        model,
        IMAGES[:200],
        LABELS[:200],
        attacks=None,
        views=1,
        adversarial=result.images[order],
    )
    assert table.attacks() == ["own"]
    expected = result.logits[table.source[table.is_attacked]]
    np.testing.assert_allclose(table.logits[table.is_attacked, 0], expected, atol=1e-4)
    assert len(set(zip(table.source, table.part, strict=True))) == 200
    assert guard.metrics["methods"]["views"]["detection_rate"]["rate"] > 0.9


def test_evaluate_leaves_out_what_the_detector_was_made_from(guard, run):
    metrics = scoreguard.evaluate(guard, IMAGES[400:800], LABELS[400:800], attacks="cw")
    table = ScoreTable.read(run / "scores.parquet")
    unused = table.source[table.is_clean & (table.part == "test") & (table.source >= 400)]
    rows = [*unused, *range(600, 800)]
    assert metrics["images"]["test"] == len(rows)
    assert (
        metrics["methods"]["views"]["false_alarm_rate"]["rate"]
        == guard.check(IMAGES[rows]).flagged.mean()
    )
    assert metrics["methods"]["views"]["detection_rate"]["rate"] > 0.9


def test_calibrating_restores_the_rate_on_other_images_from_a_new_camera(guard):
    grainy = (IMAGES[600:] + np.random.default_rng(0).normal(0, 0.08, IMAGES[600:].shape)).clip(
        0, 1
    )
    assert guard.check(grainy[250:], fpr=0.1).flagged.mean() > 0.25
    renewed = guard.calibrate(grainy[:250], fpr=0.1)
    assert renewed.check(grainy[250:]).flagged.mean() == pytest.approx(0.1, abs=0.055)
    np.testing.assert_array_equal(renewed.check(IMAGES[:9]).score, guard.check(IMAGES[:9]).score)


def test_folders_named_by_number_stay_numbers_beyond_ten_classes(tmp_path):
    network = torch.nn.Sequential(material.network(), torch.nn.ConstantPad1d((2, 0), -9.0))
    names = [f"{label + 2}/{i}.png" for i, label in enumerate(LABELS[:200])]
    for part in (slice(100), slice(100, 200)):
        folder = tmp_path / str(part.stop)
        material.write_pngs(folder, IMAGES[part], names[part])
        material.write_pngs(folder, IMAGES[part.stop + 200 :][:2], ["0/a.png", "1/b.png"])
    guard = scoreguard.fit(network, tmp_path / "100", **QUICK)
    assert scoreguard.evaluate(guard, tmp_path / "200", attacks="fgsm")["model"]["accuracy"] > 0.9


def test_a_bad_image_is_flagged_and_spares_the_others(guard):
    images = IMAGES[600:604].copy()
    images[1, 0, 3, 3] = np.nan
    verdicts = guard.check(images)
    assert (verdicts.flagged[1], verdicts.label[1]) == (True, -1)
    np.testing.assert_allclose(verdicts.score[2:], guard.check(images[2:]).score, atol=1e-3)
    assert len(guard.check(images[:0])) == 0


def test_views_and_attacks_are_named_as_on_the_command_line():
    options = {"views": "mirror", "attacks": "default,cw,bim", "audit": False}
    metrics = scoreguard.fit(material.network(), IMAGES[:60], **options).metrics
    assert metrics["views"] == ["mirror"]
    assert list(metrics["attacks"])[-3:] == ["patch", "cw", "bim #13"]


def test_own_attacks_without_originals_count_by_their_labels_or_are_called_unknown(guard, tmp_path):
    result = attacks.DDN(steps=12)(material.network(), IMAGES[900:940], LABELS[900:940])
    images = np.concatenate([result.images[result.success], IMAGES[940:980]])
    labels = np.concatenate([LABELS[900:940][result.success], LABELS[940:980]])
    folder = material.write_pngs(
        tmp_path, images, [f"{label}/{i}.png" for i, label in enumerate(labels)]
    )
    fooling = (material.logits_of(material.network(), images).argmax(axis=1) != labels).sum()
    # Digits resemble one another, so the clean images are few, lest one pass for an original.
    labelled, bare = (
        scoreguard.evaluate(guard, IMAGES[600:602], adversarial=a) for a in (folder, images)
    )
    assert labelled["methods"]["views"]["detection_rate"]["count"] == fooling
    assert not labelled["notices"]
    assert "Success is unknown" in bare["notices"][0]


def test_a_device_with_little_memory_still_tunes_and_audits():
    network = material.network()

    def small(images):
        if images.requires_grad and len(images) > 6:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return network(images)

    guard = scoreguard.fit(small, IMAGES[:60], attacks="fgsm", views="median")
    assert guard.metrics["model"]["has_gradients"]
    guard.runner.batch_size = 512
    assert (
        attacks.tune_epsilon(attacks.FGSM(), guard.classifier, IMAGES[:60], success=0.5).epsilon
        < 0.3
    )
    guard.runner.batch_size = 512
    result = scoreguard.audit(guard, IMAGES[60:80], epsilons=[0.4], limit=10, steps=10)
    assert result["budgets"][0]["attackers"]["undefended"]["rate"] == 1
