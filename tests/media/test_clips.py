import dataclasses
import io
import multiprocessing
import struct

import av
import numpy as np
import pytest
from PIL import Image

from fas import FasError
from fas.media import clips, videos
from fas.media.clips import Frame, evenly_spaced
from fas.media.opening import is_clip, open_media
from fas.media.writing import write_clip as write_frames
from tests.media.samples import HLG, PQ, encode, first_picture, gap, in_hdr, in_p3, number_shown, numbered, saved
from tests.support import portrait, write_clip

FASTSTART = {"movflags": "faststart"}


def kept(source, count):
    """The frames' stated numbers, and the numbers that they show."""
    frames = list(open_media(source).spaced(count))
    return [frame.number for frame in frames], [number_shown(frame.picture) for frame in frames]


def damage(source):
    clip = open_media(source)
    list(clip.spaced(10))
    return clip.damage


def remux(source, target, keep=slice(None), shift=0):
    with av.open(source) as whole, av.open(target, "w") as part:
        stream = part.add_stream_from_template(whole.streams.video[0])
        for packet in [packet for packet in whole.demux() if packet.size][keep]:
            if shift:
                packet.pts -= round(shift / 25 / packet.time_base)
                packet.dts -= round(shift / 25 / packet.time_base)
            packet.stream = stream
            part.mux(packet)
    return target


CONTAINERS = [
    ("a:b%d.mp4", "libx264"),
    ("a.mkv", "libx264"),
    ("a.avi", "libx264"),
    ("a.avi", "mpeg4"),
    ("a.webm", "libvpx"),
    ("a.wmv", "wmv2"),
    ("a.flv", "flv"),
    ("a.mts", "libx264"),
    ("a.mpg", "mpeg2video"),
    ("a.h264", "libx264"),
]


@pytest.mark.parametrize(("name", "codec"), CONTAINERS)
def test_frames_are_the_ones_they_claim_to_be(tmp_path, name, codec):
    path = encode(tmp_path / name, numbered(40), codec)
    assert kept(path, 4) == kept(path.read_bytes(), 4) == ([5, 15, 25, 35],) * 2
    assert is_clip(path)
    assert damage(path) == ""
    assert [frame.time for frame in open_media(path).every()] == pytest.approx(np.arange(40) / 25, abs=1e-3)


def test_a_short_clip_gives_each_frame_once(tmp_path):
    assert kept(encode(tmp_path / "a.mov", numbered(3)), 4) == ([0, 1, 2],) * 2


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {"x264-params": "keyint=16:bframes=3:b-adapt=0:scenecut=0"}),
        ("a.mkv", "libx264", {"x264-params": "keyint=16:bframes=3:b-adapt=0:scenecut=0:open-gop=1"}),
        ("a.mov", "libx265", {"x265-params": "keyint=16:bframes=3:b-adapt=0:scenecut=0:log-level=none"}),
        ("a.webm", "libvpx-vp9", {"g": "16", "deadline": "realtime"}),
    ],
)
@pytest.mark.parametrize("threads", [1, 3])
def test_the_shortcut_gives_the_bytes_of_a_full_decoding(tmp_path, monkeypatch, name, codec, options, threads):
    path = encode(tmp_path / name, numbered(70), codec, options=options)
    with av.open(path) as container:
        expected = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    monkeypatch.delattr(videos.Video, "_decode_all")
    for count in (1, 2, 3, 7, 10, 70):
        frames = list(open_media(path, threads=threads).spaced(count))
        assert [frame.number for frame in frames] == evenly_spaced(70, count)
        assert all(np.array_equal(frame.picture, expected[frame.number]) for frame in frames)
        hasty = open_media(path, threads=threads).spaced(count, hasty=True)
        assert sorted(hasty, key=lambda frame: frame.part) == frames


def test_frames_too_many_to_hold_are_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(videos, "_MOST_HELD", 1)
    assert kept(encode(tmp_path / "a.mp4", numbered(40)), 4) == ([5, 15, 25, 35],) * 2


def test_a_second_look_gives_other_frames_of_the_same_parts(tmp_path):
    clip = open_media(encode(tmp_path / "a.mp4", numbered(60)))
    found = [(frame.part, frame.number, number_shown(frame.picture)) for frame in clip.second_look(5, [3, 0])]
    assert found == [(0, 2, 2), (0, 10, 10), (3, 38, 38), (3, 46, 46)]
    assert list(clip.second_look(60, range(60))) == list(clip.second_look(5, [])) == []


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.avi", "mpeg4")])
def test_a_variable_rate_is_sampled_evenly_in_time(tmp_path, name, codec):
    times = [*range(20), 20, *range(60, 80)]  # frame 20 fills half of the time
    path = encode(tmp_path / name, numbered(41), codec, times=times)
    assert kept(path, 4) == ([10, 20, 20, 31],) * 2
    assert damage(path) == ""


def test_frames_that_an_edit_list_hides_are_not_seen(tmp_path):
    path = remux(encode(tmp_path / "a.mp4", numbered(50)), tmp_path / "b.mp4", shift=10)
    assert kept(path, 4) == ([5, 15, 25, 35], [15, 25, 35, 45])
    assert damage(path) == ""


def test_a_clip_trimmed_between_key_frames_is_counted_by_decoding(tmp_path):
    whole = write_clip(tmp_path / "a.mkv", numbered(60), bf="0", g="20", sc_threshold="0")
    path = remux(whole, tmp_path / "b.mkv", slice(7, None))
    assert kept(path, 4) == ([5, 15, 25, 35], [25, 35, 45, 55])
    assert damage(path) == ""


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "AVIF"])
def test_an_animation_is_a_clip(kind):
    first, *rest = numbered(3)
    content = saved(first, kind, save_all=True, append_images=rest, duration=[100, 700, 200], speed=10)
    assert kept(content, 10) == ([0, *[1] * 7, 2, 2],) * 2
    assert damage(content) == ""


@pytest.mark.parametrize("kind", ["GIF", "PNG"])
def test_a_truncated_animation_says_so(kind):
    first, *rest = numbered(6)
    content = saved(first, kind, save_all=True, append_images=rest, duration=100, loop=0)
    for share in (0.25, 0.5, 0.95):
        assert "cut short" in damage(content[: int(share * len(content))])


@pytest.mark.parametrize("suffix", ["avi", "mp4", "mkv"])
def test_tags_that_are_not_utf8_cost_no_frame(tmp_path, suffix):
    content = write_clip(tmp_path / f"a.{suffix}", numbered(3)).read_bytes()
    assert b"Lavf" in content
    assert kept(content.replace(b"Lavf", "Café".encode("latin-1")), 3) == ([0, 1, 2], [0, 1, 2])


@pytest.mark.parametrize(("name", "codec"), CONTAINERS[:8])
def test_a_truncated_clip_says_so(tmp_path, name, codec):
    content = encode(tmp_path / name, numbered(100), codec, muxing=FASTSTART, gop_size=10).read_bytes()
    for share in (0.6, 0.85):
        assert "cut short" in damage(content[: int(share * len(content))])


@pytest.mark.parametrize("layout", ["yuv420p", "yuva420p"])
def test_a_browsers_recording_is_whole_unless_it_ends_within_a_frame(tmp_path, layout):
    path = encode(tmp_path / "a.webm", numbered(20), "libvpx-vp9", muxing={"live": "1"}, pix_fmt=layout, gop_size=1)
    assert damage(path) == ""
    assert "cut short" in damage(path.read_bytes()[:-200])


def test_a_truncated_clip_is_counted_by_decoding(tmp_path):
    content = write_clip(tmp_path / "a.mp4", numbered(60), bf="0").read_bytes()
    half = content[: len(content) // 2]
    (decoded,) = {len(list(open_media(half, threads=threads).every())) for threads in (1, 4)}
    assert 20 < decoded < 35
    assert kept(half, 4) == (evenly_spaced(decoded, 4),) * 2
    with pytest.raises(FasError, match="cannot read"):
        kept(content[: content.index(b"mdat") + 40], 2)


@pytest.mark.parametrize(("name", "codec"), CONTAINERS[:8])
def test_a_clip_with_a_hole_says_so(tmp_path, name, codec):
    content = encode(tmp_path / name, numbered(250), codec, muxing=FASTSTART, gop_size=2).read_bytes()
    third = len(content) // 3
    assert damage(content[:third] + bytes(third) + content[2 * third :])
    assert damage(content[:-third] + bytes(third))


def test_one_spoiled_frame_leaves_a_clip_whole(tmp_path):
    path = encode(tmp_path / "a.mov", numbered(60), "mjpeg", pix_fmt="yuvj420p")
    with av.open(path) as container:
        packet = list(container.demux())[3]
    content = path.read_bytes().replace(bytes(packet), bytes(packet.size))
    clip = open_media(content)
    assert [number_shown(frame.picture) for frame in clip.every()] == [0, 1, 2, *range(4, 60)]
    assert clip.damage == ""


@pytest.mark.parametrize(
    "text",
    [
        "ffconcat version 1.0\nfile other.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n#EXT-X-ENDLIST\n",
    ],
)
@pytest.mark.parametrize("name", ["a.mp4", "a.m3u8", "%d.png"])
def test_no_file_leads_to_another(tmp_path, monkeypatch, text, name):
    monkeypatch.chdir(tmp_path)
    encode(tmp_path / "other.ts", numbered(3))
    portrait().save(tmp_path / "1.png")
    (tmp_path / name).write_text(text)
    for source in (name, text.encode()):
        with pytest.raises(FasError, match="playlist is never followed"):
            open_media(source)


def test_hdf5_is_read_by_content_and_leads_to_no_other_file(tmp_path):
    h5py = pytest.importorskip("h5py")
    other = str(tmp_path / "other.bin")
    with h5py.File(other, "w") as file:
        for number, image in enumerate(numbered(12)):
            file[f"Frame_{number}/array"] = np.asarray(image).transpose(2, 0, 1)
    assert kept(other, 2) == ([3, 9],) * 2
    layout = h5py.VirtualLayout((3, 48, 64), np.uint8)
    layout[:] = h5py.VirtualSource(other, "Frame_0/array", (3, 48, 64))
    for refer in (
        lambda file: file.update({"Frame_0": h5py.ExternalLink(other, "Frame_0")}),
        lambda file: file.update({"Frame_0/array": h5py.ExternalLink(other, "Frame_0/array")}),
        lambda file: file.create_virtual_dataset("Frame_0/array", layout),
        lambda file: file.create_dataset("Frame_0/array", (3, 8, 8), np.uint8, external=[(other, 0, 192)]),
    ):
        with h5py.File(tmp_path / "a.hdf5", "w") as file:
            refer(file)
        with pytest.raises(FasError, match="data elsewhere"):
            kept(tmp_path / "a.hdf5", 2)


def test_a_bad_or_oversized_video_is_named(tmp_path, monkeypatch):
    (tmp_path / "a.mp4").write_text("not a video")
    with pytest.raises(FasError, match=r"cannot read .*a\.mp4"):
        kept(tmp_path / "a.mp4", 2)
    monkeypatch.setattr(clips, "MAX_FRAMES", 5)
    for name in ("b.mp4", "b.mkv"):  # only the first states its length
        with pytest.raises(FasError, match="past the limit"):
            open_media(write_clip(tmp_path / name, numbered(6)))


def test_a_video_that_cannot_be_converted_is_named(tmp_path):
    path = encode(tmp_path / "a.mkv", numbered(2), colorspace=10)  # BT.2020 with constant luminance
    with pytest.raises(FasError, match=r"a\.mkv.*cannot be converted"):
        kept(path, 2)


@pytest.mark.parametrize("rotation", [90, 180, 270])
def test_a_rotation_tag_is_applied_exactly_once(tmp_path, rotation):
    upright = portrait().resize((96, 64))
    path = write_clip(tmp_path / "a.mp4", [upright.rotate(-rotation, expand=True)] * 2, rotation)
    cv2 = pytest.importorskip("cv2")  # which turns frames by itself, as a player does
    assert gap(cv2.VideoCapture(str(path)).read()[1][..., ::-1], upright) < 6
    assert gap(first_picture(path), upright) < 6


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
def test_a_mirroring_tag_and_wide_pixels_are_applied(tmp_path, rotation):
    shown = portrait().resize((96, 64))
    stored = shown.transpose(Image.Transpose.FLIP_LEFT_RIGHT).rotate(-rotation, expand=True)
    squeezed = stored.resize((stored.width // 2, stored.height))
    path = write_clip(tmp_path / "a.mp4", [squeezed] * 2, rotation, mirrored=True, pixel_shape=2)
    assert gap(first_picture(path), shown) < 8


def test_only_the_clean_aperture_is_seen(tmp_path):
    scene = portrait().resize((96, 64))
    content = bytearray(encode(tmp_path / "a.mov", [scene] * 2, options={"crf": "10"}).read_bytes())
    aperture = struct.pack(">I4s8i", 40, b"clap", 48, 1, 32, 1, 8, 1, 0, 1)  # 48 x 32, and 8 right of the middle
    place = content.rindex(b"avcC") - 4
    for box in (b"avc1", b"stsd", b"stbl", b"minf", b"mdia", b"trak", b"moov"):  # each grows by it
        start = content.rindex(box, 0, place) - 4
        struct.pack_into(">I", content, start, struct.unpack_from(">I", content, start)[0] + len(aperture))
    content[place:place] = aperture
    assert gap(first_picture(content), scene.crop((32, 16, 80, 48))) < 6


def test_a_size_may_change_within_a_clip(tmp_path):
    sizes = [(64, 48), (96, 128)]
    halves = [encode(tmp_path / "a.ts", [portrait().resize(size)] * 10).read_bytes() for size in sizes]
    frames = list(open_media(b"".join(halves)).spaced(2))
    assert [frame.picture.size for frame in frames] == sizes
    assert gap(frames[1].picture, portrait().resize(sizes[1])) < 10


def test_an_interlaced_clip_shows_no_comb(tmp_path):
    fields = [np.roll(np.asarray(portrait().resize((128, 96))), 6 * moment, 1) for moment in range(12)]
    woven = [np.where(np.arange(96)[:, None, None] % 2, fields[n], fields[n + 1]) for n in range(0, 12, 2)]
    options = {"crf": "8", "x264-params": "bff=1"}
    path = encode(tmp_path / "a.mp4", [Image.fromarray(frame) for frame in woven], options=options)
    (frame,) = open_media(path).spaced(1)
    assert gap(frame.picture, fields[6]) < gap(woven[3], fields[6]) / 2


def planes(signal, matrix, layout="yuv444p10le", full_range=False):
    frame = av.VideoFrame.from_ndarray((65535 * signal).round().astype(np.uint16), format="rgb48le")
    return frame.reformat(format=layout, dst_colorspace=matrix, dst_color_range=1 + full_range, threads=1)


def tagged(path, frame, primaries, transfer):
    tags = {"colorspace": frame.colorspace, "color_range": frame.color_range, "pix_fmt": frame.format.name}
    return encode(path, [frame], options={"qp": "0"}, color_primaries=primaries, color_trc=transfer, **tags)


@pytest.mark.parametrize("matrix", ["itu601", "itu709", "bt2020"])
@pytest.mark.parametrize("full_range", [False, True])
def test_the_matrix_and_the_range_are_honoured(tmp_path, matrix, full_range):
    frame = planes(np.asarray(portrait()) / 255, matrix, "yuv444p", full_range)
    assert gap(first_picture(tagged(tmp_path / "a.mp4", frame, 1, 1)), portrait()) < 1


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_an_hdr_clip_looks_like_an_ordinary_one(tmp_path, transfer):
    frame = planes(in_hdr((np.asarray(portrait()) / 255) ** 2.4, transfer), "bt2020")
    assert gap(first_picture(tagged(tmp_path / "a.mov", frame, 9, transfer)), portrait()) < 1


def test_hdr_highlights_keep_their_order_and_leave_the_middle_tones(tmp_path):
    light = np.tile(np.repeat([0.18, 1, 2, 4], 16)[None, :, None], (16, 1, 3))
    path = tagged(tmp_path / "a.mov", planes(in_hdr(light, PQ), "bt2020"), 9, PQ)
    grey, *highlights = np.asarray(first_picture(path))[8, 8::16, 1].tolist()
    assert grey == pytest.approx(255 * 0.18 ** (1 / 2.4), abs=1)
    assert 220 < highlights[0] < highlights[1] < highlights[2] == 255


def test_a_wide_gamut_clip_is_converted(tmp_path):
    frame = planes(np.asarray(in_p3(portrait())) / 255, "itu709")
    assert gap(first_picture(tagged(tmp_path / "a.mov", frame, 12, 13)), portrait()) < 1


def test_a_written_clip_keeps_colours_times_and_places(tmp_path):
    scene = portrait().resize((97, 65))
    times = [0, 0.04, 0.5, 0.6, 2]
    frames = [Frame(number, times[number], times[number + 1] - times[number], scene) for number in range(4)]
    frames[3] = dataclasses.replace(frames[3], picture=Image.new("RGB", (20, 40), "red"))
    write_frames(tmp_path / "a.mp4", frames)
    read = list(open_media(tmp_path / "a.mp4").every())
    assert [(frame.time, frame.duration) for frame in read] == [
        pytest.approx((frame.time, frame.duration)) for frame in frames
    ]
    assert gap(read[0].picture.crop((0, 0, 97, 65)), scene) < 8
    assert read[3].picture.getpixel((48, 32)) == pytest.approx((255, 0, 0), abs=6)
    assert read[3].picture.getpixel((5, 32)) == pytest.approx((0, 0, 0), abs=6)
    with av.open(tmp_path / "a.mp4") as container:
        tags = container.streams.video[0].cctx
        assert (tags.colorspace, tags.color_primaries, tags.color_trc, tags.color_range) == (1, 1, 1, 1)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_decodes_what_its_parent_did(tmp_path):
    source = io.BytesIO(encode(tmp_path / "a.mp4", numbered(40)).read_bytes())
    expected = kept(source, 4)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(kept, (source, 4)).get(60) == expected
