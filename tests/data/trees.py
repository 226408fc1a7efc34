"""Tiny trees in the layouts of the official downloads, of real videos."""

import json
import random
import zlib

from PIL import Image

from tests.support import pattern, write_clip


def clip(path, attack, picture=None):
    if picture:  # turned by an angle of its own, since equal clips on both sides of a split are refused
        frames = [picture.rotate(random.Random(str(path.parts[-5:])).uniform(-15, 15), Image.BILINEAR)] * 3
    else:
        frames = [pattern(attack, [zlib.crc32(path.name.encode()), i]) for i in range(3)]
    write_clip(path, frames)


def still(path, attack):
    path.parent.mkdir(parents=True, exist_ok=True)
    pattern(attack, 0).save(path)


def text(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode())


def oulu(root, make=clip):
    for split, subject in (("Train", 1), ("Train", 2), ("Dev", 21), ("Test", 36)):
        for kind in range(1, 6):
            make(root / f"{split}_files/6_2_{subject:02}_{kind}.avi", kind > 1)
    text(root / "Train_files/6_2_01_1.txt", "0,1,2,3,4")


def casia_fasd(root, make=clip):
    for split, subject in (("train", 1), ("train", 2), ("test", 1)):
        for name in ("1", "2", "HR_1", "3", "HR_2", "6", "HR_4"):
            make(root / f"CASIA_faceAntisp/{split}_release/{subject}/{name}.avi", name not in ("1", "2", "HR_1"))


def replay_attack(root, make=clip):
    for split, client in (("train", "001"), ("replayattack-devel", "003"), ("test", "009")):
        make(root / f"{split}/real/client{client}_session01_webcam_authenticate_adverse_1.mov", False)
        for support in ("fixed", "hand"):
            for device in ("print", "mobile"):
                make(
                    root
                    / f"{split}/attack/{support}/attack_{device}_client{client}_session01_highdef_photo_adverse.mov",
                    True,
                )
    make(root / "enroll/train/client001_session01_webcam_enroll_adverse_1.mov", False)


def msu_mfsd(root, make=clip):
    for client in ("001", "002", "003"):
        for camera, suffix in (("android", "mp4"), ("laptop", "mov")):
            make(root / f"scene01/real/real_client{client}_{camera}_SD_scene01.{suffix}", False)
            for kind in ("ipad_video", "printed_photo"):
                make(root / f"scene01/attack/attack_client{client}_{camera}_SD_{kind}_scene01.{suffix}", True)
    text(root / "train_sub_list.txt", "02\r\n03\r\n")
    text(root / "test_sub_list.txt", "01\r\n")


def siw_m(root):
    for folder in ("Live/Train", "Live/Test", "Replay", "Paper", "Mask/PaperMask", "Partial/PaperGlasses"):
        for number in (1, 2):
            clip(root / f"{folder}/{number}.mov", "Live" not in folder)


def siw_mv2(root):
    for name in (
        "Live/Live_1",
        "Live/Live_2",
        "Spoof/Print/Paper_1",
        "Spoof/Mask_PaperMask/Mask_Paper_1",
        "Spoof/Print/Paper_2",
    ):
        clip(root / f"{name}.mov", "Live" not in name)
    text(root / "trainlist_live.txt", "Live_1\nLive_9\n")
    text(root / "testlist_live.txt", "Live_2\n")
    text(root / "trainlist_all.txt", "Paper_1\nPaper_1\nPaper_1\n")
    text(root / "testlist_all.txt", "Mask_Paper_1\n")


def celeba_spoof(root):
    root = root / "CelebA_Spoof"
    for split, subject in (("train", 3025), ("test", 7)):
        labels = {}
        for name, kind, box in (("live/000001.jpg", 0, "-7 7 112 112 0.9"), ("spoof/000002.png", 9, "")):
            still(path := root / f"Data/{split}/{subject}/{name}", kind)
            text(path.with_name(f"{path.stem}_BB.txt"), box)
            labels[f"Data/{split}/{subject}/{name}"] = [0] * 40 + [kind, 0, 0, int(kind > 0)]
        text(root / f"metas/intra_test/{split}_label.json", json.dumps(labels))
    still(root / "Data/train/99/live/000003.jpg", False)


def casia_surf(root):
    for subject in ("CLKJ_AS0005", "CLKJ_BS0005"):
        for part, name in (("real", "real"), ("fake", "04_en_b")):
            for kind in ("color", "depth", "ir"):
                still(root / f"Training/{part}_part/{subject}/{name}.rssdk/{kind}/31.jpg", part == "fake")
    for number in (0, 1):
        for kind in ("color", "depth", "ir"):
            still(root / f"Val/0000/00000{number}-{kind}.jpg", not number)
    text(root / "val_private_list.txt", "".join(f"Val/0000/00000{n}-color.jpg d.jpg i.jpg {n}\n" for n in (0, 1)))


def cefa(root):
    for race, number in ((1, "120"), (2, "120"), (1, "250")):
        for kind in ("1_1_1", "3_1_2", "3_1_4"):
            for frame in range(1, 13):
                still(root / f"Ethnicity/AF/AF-{number}/{race}_{number}_{kind}/color/{frame}.jpg", kind != "1_1_1")
    still(root / "Ethnicity/AF/AF-120/1_120_1_1_1/depth/1.jpg", False)
    still(root / "Mask/3D-Mask/001/1_001_1_1_1_1_1/color/0001.jpg", True)
    still(root / "train/3_007_1_1_1/profile/0001.jpg", False)
    still(root / "dev/003062/profile/0001.jpg", False)
    text(root / "4@1_dev_ref.txt", "dev/003062 1\n")


def wmca(root):
    import h5py
    import numpy as np

    (folder := root / "WMCA/face-station/01.02.18").mkdir(parents=True)
    text(root / "PROTOCOL-grandtest.csv", "face-station/01.02.18/000_01_000_0_00,0,0,eval\n")
    for client, code in enumerate(("0_00", "0_01", "3_04", "3_05", "1_02", "2_18", "1_04")):
        with h5py.File(folder / f"{client:03}_01_{client:03}_{code}.hdf5", "w") as file:
            for frame in range(12):
                file[f"Frame_{frame}/array"] = np.full((3, 16, 16), 20 * frame + 10, np.uint8)


def lcc_fasd(root):
    for folder in ("real", "spoof"):
        for frame in (0, 15):
            names = {"training": f"CAM_id3_s0_{frame}", "development": f"CAM_id41_s1_{frame}"}
            for split, name in (names | {"evaluation": f"{folder}_{frame}"}).items():
                still(root / f"LCC_FASD/LCC_FASD_{split}/{folder}/{name}.png", folder == "spoof")


def nuaa(root):
    for top, form in (("raw", "Raw"), ("Detectedface", "Face")):
        for role in ("Client", "Imposter"):
            for session in (1, 2, 3):
                for frame in (0, 7):
                    still(root / f"{top}/{role}{form}/0004/0004_01_00_0{session}_{frame}.jpg", role == "Imposter")
    text(root / "raw/client_test_raw.txt", "0004\\0004_01_00_02_7.jpg\r\n")


MICO = {"oulu-npu": oulu, "casia-fasd": casia_fasd, "replay-attack": replay_attack, "msu-mfsd": msu_mfsd}
TREES = MICO | {
    "siw-m": siw_m,
    "siw-mv2": siw_mv2,
    "celeba-spoof": celeba_spoof,
    "casia-surf": casia_surf,
    "cefa": cefa,
    "wmca": wmca,
    "lcc-fasd": lcc_fasd,
    "nuaa": nuaa,
}
