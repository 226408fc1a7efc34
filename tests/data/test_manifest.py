import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fas import FasError, tables
from fas.data.manifest import one_spelling_each, read_manifest
from fas.data.samples import Sample, as_columns
from fas.tables import write_table

CLEAN = "path,label,domain,split\nsub/é.png,bonafide,café,train\nb c.png,attack,café,dev\n"


def read(folder, text, encoding="utf-8", **options):
    (folder / "m.csv").write_bytes(text.encode(encoding))
    return read_manifest(folder / "m.csv", **options)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n,,,\n"),
        CLEAN.replace("\n", ",,\n"),
        "My recordings, 2026\n\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("path,label,domain", '"File Name",LABEL,Domain'),
        CLEAN.replace("bonafide", "Bona Fide").replace("attack", "SPOOF").replace("dev", "Val"),
        CLEAN.replace("sub/", ".\\sub\\"),
        unicodedata.normalize("NFD", CLEAN),
        CLEAN.replace("path,label,domain,split", "ImagePath,Ground Truth,Camera,set"),
        CLEAN.replace("split", "used for"),
        CLEAN.replace("café,dev", "CAFÉ,dev"),
        CLEAN + "Total,2\n",
        CLEAN + ",Total (all cameras):,,2\n",
    ],
)
def test_a_file_as_people_save_it(tmp_path, text):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/é.png").touch()
    assert read(tmp_path, text) == [
        Sample(f"{tmp_path}/sub/é.png", 0, "café", split="train"),
        Sample(f"{tmp_path}/b c.png", 1, "café", split="dev"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\na,1\n", "line 2: the label '1' is a number.*--bonafide-label"),
        ("path,label\na,live\n\nb,maybe\n", "line 4: the label 'maybe'"),
        ("path,label\n,live\n", "line 2: the path is empty"),
        ("path,label\na,b.png,live\n", "line 2: 3 cells in 2 columns"),
        ("path,label,label\na,live,live\n", "two columns are named 'label'"),
        ("name,guess\na.png,live\n", "no header line with the columns path and label. It has 'name', 'guess'"),
        ("a.png 1\nb.png 0\n", "line 1: the label '1' is a number.*--bonafide-label"),
        ("a.png live\nb.png\n", "line 2: this is not the 2 values path label"),
        ("path,label,user,person\na,live,1,2\n", "'user' and 'person' could each be the subject"),
        ("path,label,set\na,live,train\nb,live,holdout\n", "line 3: the split 'holdout'"),
        ("PK\x03\x04\x14", "is a workbook"),
        ("path,label\n", "no rows"),
        ('label,path\nlive,"a\nlive,b\n', "Is a quote left open"),
        ("path,label,video\na,live,1\nb,fake,1\n", "line 3: video '1' has both labels"),
        ("path,label,split\na,live,holdout\n", "the split 'holdout'"),
    ],
)
def test_a_fault_is_named(tmp_path, text, message):
    with pytest.raises(FasError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named(tmp_path, encoding):
    with pytest.raises(FasError, match="is not UTF-8"):
        read(tmp_path, CLEAN, encoding)


@pytest.mark.parametrize(("bonafide", "labels"), [(0, [0, 1, 1]), (1, [1, 0, 1])])
def test_numbers_follow_the_stated_polarity(tmp_path, bonafide, labels):
    assert [s.label for s in read(tmp_path, "path,label\na,0\nb,+1\nc,-2.0\n", bonafide_label=bonafide)] == labels


def test_a_polarity_that_no_row_has_is_refused(tmp_path):
    with pytest.raises(FasError, match="no label is 0"):
        read(tmp_path, "path,label\na,1\nb,-1\n", bonafide_label=0)


def test_too_many_rows_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROWS", 100)
    with pytest.raises(FasError, match="more rows than the limit of 100"):
        read(tmp_path, "path,label\n" + "a,live\n" * 200)


@given(st.lists(st.text("ab,;\"'=+-@ é|", max_size=6).map(str.strip), min_size=1, max_size=5))
def test_any_text_survives_a_round_trip_and_is_no_formula(tmp_path, names):
    samples = [Sample(f"/{i}.png", i % 2, subject=name) for i, name in enumerate(names)]
    write_table(tmp_path / "m.csv", as_columns(samples))
    assert read_manifest(tmp_path / "m.csv") == samples
    cells = [cell for row in tables.csv.reader((tmp_path / "m.csv").read_text().splitlines()) for cell in row]
    assert not any(cell.startswith(tuple("=+-@")) for cell in cells)


@given(st.text('ab,;"\n\r\t\0 ', max_size=30))
def test_any_garbage_reads_or_gets_a_message(tmp_path, garbage):
    try:
        assert read(tmp_path, f"path,label\na,live\n{garbage}")[0].label == 0
    except FasError as error:
        assert "m.csv" in str(error)


@pytest.mark.parametrize(
    "text", ["a b.png 1\r\n\n# 2\nc.png\t 0\n", "a b.png,1\nc.png,0", "path label\na b.png 1\nc.png 0"]
)
def test_a_list_with_a_stated_polarity(tmp_path, text):
    assert read(tmp_path, text, bonafide_label=1) == [Sample(f"{tmp_path}/a b.png", 0), Sample(f"{tmp_path}/c.png", 1)]


def test_synonyms_and_unused_columns_are_named(tmp_path, caplog):
    caplog.set_level("INFO", "fas")
    text = ",path,label,Person,group,clip,video,source,\n0,a,live,Sum,A,1,v,web,x\n"
    assert read(tmp_path, text, explain=True) == [Sample(f"{tmp_path}/a", 0, video="v", subject="Sum")]
    assert "'Person' as the subject" in caplog.text
    assert "not used: 'group', 'clip', 'source', 'column_9'" in caplog.text


def test_letter_case_splits_nothing_within_or_across_manifests(tmp_path):
    first = read(tmp_path, "path,label,subject,video,attack_type\na,fake,Ann,V,Print\nb,fake,ANN,v,print\n")
    second = read(tmp_path, "path,label,subject,video,attack_type\nc,fake,ann,v,PRINT\n")
    assert first[0].recording == first[1].recording
    assert {(s.subject, s.video, s.attack_type) for s in one_spelling_each(first + second)} == {("Ann", "V", "Print")}
