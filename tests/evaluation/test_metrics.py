import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score, roc_curve

from fas import FasError
from fas.evaluation import Scores, eer_threshold, intervals, measure, read_scores, write_scores
from fas.evaluation.uncertainty import span
from tests.support import fas_command, refused

TIED = st.lists(st.integers(0, 8).map(lambda n: n / 8), min_size=1, max_size=40)


def scores(live, attacks, **columns):
    return Scores([0] * len(live) + [1] * len(attacks), [*live, *attacks], columns)


@given(TIED, TIED, st.integers(0, 8))
def test_against_scikit_learn_and_counting(live, attacks, eighths):
    data, threshold = scores(live, attacks), eighths / 8
    found = measure(data, threshold)
    false_alarms, hits, _ = roc_curve(data.labels, data.values, drop_intermediate=False)
    gaps = np.abs(false_alarms - (1 - hits))
    assert found.auc == pytest.approx(roc_auc_score(data.labels, data.values))
    assert found.eer == pytest.approx(((false_alarms + 1 - hits) / 2)[gaps <= gaps.min() + 1e-9].min())
    assert found.attack_tpr_at_1pct_fpr == pytest.approx(hits[false_alarms <= 0.01].max())
    assert found.bpcer_at_apcer["0.1"] == pytest.approx(false_alarms[1 - hits <= 0.1 + 1e-9].min())
    assert found.apcer == pytest.approx(np.mean(np.array(attacks) < threshold))
    assert found.bpcer == pytest.approx(np.mean(np.array(live) >= threshold))
    if (equal := eer_threshold(data)) is not None:
        assert measure(data, equal).hter == pytest.approx(found.eer)


def test_apcer_is_the_worst_types():
    found = measure(scores([0.1] * 10, [0.9] * 95 + [0.2] * 5, attack_type=[""] * 10 + ["print"] * 90 + ["mask"] * 10))
    assert (found.apcer, found.apcer_pooled, found.acer, found.hter) == (0.5, 0.05, 0.25, 0.025)
    assert found.apcer_by_type == {"mask": 0.5, "print": 0}


def test_the_two_meanings_of_tpr_differ():
    found = measure(scores([0.1, 0.2, 0.3, 0.6], [0.5, 0.9]))
    assert (found.attack_tpr_at_1pct_fpr, found.bonafide_tpr_at_1pct_fpr) == (0.5, 0.75)


def test_separated_classes_get_the_middle_of_the_gap_in_logits():
    assert eer_threshold(scores([0.01, 0.5], [0.9, 0.99])) == pytest.approx(0.75)
    assert 0 < eer_threshold(scores([0.0], [1.0])) <= 1


def test_what_is_undefined_is_none_and_the_rest_is_kept():
    attacks, live = measure(scores([], [0.9, 0.1])), measure(scores([0.9, 0.1], []))
    assert (attacks.apcer, attacks.bpcer, attacks.auc, attacks.eer, attacks.acer) == (0.5, None, None, None, None)
    assert (live.apcer, live.bpcer, live.hter) == (None, 0.5, None)
    tied = scores([0.3] * 3, [0.3] * 2)
    assert (measure(tied).auc, measure(tied).apcer, eer_threshold(tied)) == (0.5, 1, None)
    failed = measure(scores([np.nan, 0.1], [np.nan, np.nan]))
    assert (failed.bpcer, failed.apcer, failed.bonafide_failures, failed.attack_failures) == (0, None, 1, 2)
    assert measure(scores([np.nan], [np.nan])).auc is None


def test_a_video_is_the_mean_of_its_scored_frames_within_its_domain():
    frames = scores([0.2, 0.4, np.nan, 0.9], [np.nan, 0.7], video=["1", "1", "1", "1", "2", ""], domain=list("aaabaa"))
    np.testing.assert_allclose(frames.at("video").values, [0.3, 0.9, np.nan, 0.7])
    with pytest.raises(FasError, match="video '1' has both labels"):
        scores([0.1], [0.9], video=["1", "1"]).at("video")


def test_intervals_resample_subjects_not_frames():
    generator = np.random.default_rng(0)
    live, attacks = (generator.normal(mean, 1, 80).repeat(25) for mean in (0, 1))
    by_subject = intervals(scores(live, attacks, subject=[str(i // 25) for i in range(4000)]), resamples=300)["auc"]
    by_frame = intervals(scores(live, attacks), resamples=300)["auc"]
    assert by_subject[0] < measure(scores(live, attacks)).auc < by_subject[1]
    assert 3.5 < np.ptp(by_subject) / np.ptp(by_frame) < 7  # about the root of 25
    assert intervals(scores([0.1], [0.9], subject=["a", "a"]))["auc"] is None


def test_no_errors_still_give_an_interval_as_wide_as_the_people_are_few():
    found = intervals(scores([0.1] * 50, [0.9] * 50, subject=[str(i // 10) for i in range(100)]), resamples=20)
    unseen = 1 - 0.025 ** (1 / 5)  # Clopper-Pearson's bound for no errors in five
    for name in ("apcer", "bpcer", "hter", "acer", "eer"):
        assert found[name] == pytest.approx((0, unseen))
    assert found["auc"] == pytest.approx((1 - unseen, 1))
    assert span((0, 3.7e-6)) == "0.00% to 0.01%"


def test_subjects_videos_and_groups_join_rows_in_any_letter_case():
    columns = {
        "subject": ["Ann", "ANN", "", "", "", ""],
        "video": ["a", "b", "Clip", "clip", "", ""],
        "group": ["", "g", "", "", "g", ""],
    }
    data = scores([0.1] * 6, [], **columns)
    assert data.people().tolist() == [0, 0, 1, 1, 0, 2]
    assert len(data.at("video").values) == 5  # a group is no video


@given(st.lists(st.floats(0, 1) | st.just(np.nan), min_size=2, max_size=9), st.booleans())
def test_score_files_keep_every_digit(tmp_path, values, bob):
    written = scores(values[:1], values[1:], subject=["=1"] * len(values))
    write_scores(tmp_path / "s.csv", written, bob)
    read = read_scores(tmp_path / "s.csv")
    np.testing.assert_array_equal(read.values, written.values)
    assert (read.labels.tolist(), read.column("subject")) == (written.labels.tolist(), written.column("subject"))


def test_a_spreadsheets_score_file(tmp_path):
    (tmp_path / "s.csv").write_text("Scores\nLabel;Score\nLive;0,25\n;\nSpoof;7,5E-01\nspoof;\nspoof;80%\n")
    np.testing.assert_array_equal(read_scores(tmp_path / "s.csv").values, [0.25, 0.75, np.nan, 0.8])
    (tmp_path / "s.csv").write_text("label,score\nlive,0.1\nspoof,high\n")
    assert "line 3: the score 'high' is not a number" in refused("metrics", tmp_path / "s.csv")


def test_bob_files_accept_a_score_that_equals_the_threshold(tmp_path):
    rows = "claimed_id,test_label,is_bonafide,attack_type,score\n"
    rows += "1,a,True,,2\n2,b,TRUE,,5\n1,c,false,print,2\n2,d,False,print,-1\n"
    (path := tmp_path / "scores-dev.csv").write_text(rows)
    found = fas_command("metrics", path, "--threshold", 2, "--json").json
    assert (found["bpcer"], found["apcer"], found["threshold"], found["auc"]) == (0, 0.5, 2, 0.875)
    assert fas_command("metrics", path, "--json").json["hter"] is None
    assert fas_command("metrics", path, "--dev", path, "--json").json["hter"] == 0.25


def test_metrics_import_no_torch(tmp_path):
    write_scores(tmp_path / "s.csv", scores([0.1], [0.9]))
    code = f"import sys, fas.cli, fas.evaluation; fas.cli.main(['metrics', '{tmp_path}/s.csv'])"
    code += "; sys.exit('torch' in sys.modules)"
    assert "AUC" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_label_words_give_attack_types_and_subjects_keep_videos_apart(tmp_path):
    (path := tmp_path / "s.csv").write_text(
        "label,score,subject,video\nlive,0,a,1\nlive,1,b,1\nprint,1,a,2\nMask,0,b,2\n"
    )
    found = fas_command("metrics", path, "--json").json
    assert (found["apcer_by_type"], found["bonafide"]) == ({"mask": 1, "print": 0}, 2)
    assert "no instrument column" in refused("metrics", path, "--species", "instrument")
