import pytest

from tests.support import fas_command, refused

SPLIT = "label,score,set\n" + "live,0.01,train\nfake,0.99,train\n" * 3 + "live,0.6,val\nfake,0.8,val\n"
SPLIT += "live,0.65,TEST\nfake,0.75,test\n"


@pytest.fixture
def metrics(tmp_path):
    def run(text, *options):
        (tmp_path / "s.csv").write_text(text)
        return fas_command("metrics", tmp_path / "s.csv", "--json", "--resamples", 0, *options)

    return run


def test_splits_are_honoured(metrics, tmp_path):
    done = metrics(SPLIT)
    assert (done.json["attacks"], done.json["bpcer"]) == (1, 1) and "using the test split" in done.err
    assert metrics(SPLIT, "--split", "all").json["attacks"] == 5
    tuned = metrics(SPLIT, "--dev", tmp_path / "s.csv").json
    assert tuned["hter"] == 0 and 0.7 < tuned["threshold"] < 0.72
    (tmp_path / "s.csv").write_text(SPLIT.replace("val", "train"))
    assert "no rows in the dev split" in refused("metrics", tmp_path / "s.csv", "--dev", tmp_path / "s.csv")


def test_same_named_videos_of_two_types_stay_apart_and_letter_case_joins(metrics):
    rows = "live,0.1,1,\nattack,0.9,1,print\nattack,0.9,1,Print\nattack,0.2,1,replay\n"
    found = metrics(f"label,score,video,attack_type\n{rows}").json
    assert (found["apcer_by_type"], found["attacks"]) == ({"print": 0, "replay": 1}, 2)


def test_a_reversed_polarity_is_pointed_out(metrics):
    text = "label,score\nlive,0.9\nlive,0.5\nattack,0.1\n"
    assert "--high bonafide" in metrics(text).err
    done = metrics(text, "--high", "bonafide")
    assert (done.json["auc"], done.json["hter"], done.json["threshold"]) == (1, 0, 0.5) and "reversed" not in done.err


@pytest.mark.parametrize("last", ["Total,1,1.0", "Average,,0.5", ",TOTAL,2", "Total (2 files),1,"])
def test_a_total_is_no_sample(metrics, last):
    found = metrics(f"file,label,score\na,1,0.1\nb,0,0.9\n{last}\n", "--bonafide-label", 1).json
    assert (found["bonafide"], found["attacks"], found["bonafide_failures"], found["auc"]) == (1, 1, 0, 1)


def test_a_helper_column_does_not_make_a_file_bobs(metrics):
    done = metrics("path,label,is_bonafide,score\na,live,True,0.1\nb,attack,False,0.9\n")
    assert done.json["auc"] == 1 and "not used: 'is_bonafide'" in done.err


def test_bobs_four_columns(metrics):
    rows = "# scores\n001 001 real/a b 2.5\n001 print  x 3\n002 replay\ty -1\n002 002 z nan\n"
    found = metrics(rows, "--threshold", 2.5).json
    assert (found["apcer_by_type"], found["bpcer"], found["bonafide_failures"]) == ({"print": 1, "replay": 0}, 0, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Results\nfile;truth;liveness\na;live;0.5\n", "label and score. It has 'file', 'truth', 'liveness'"),
        ("a.png,live,door,0.3\n", "Nor is it in bob's four columns"),
        ("", "It is empty"),
    ],
)
def test_a_refusal_says_what_it_found(tmp_path, text, message):
    (tmp_path / "s.csv").write_text(text)
    assert message in refused("metrics", tmp_path / "s.csv")
