"""HEIC and AVIF stills, which keep their geometry and colour in boxes of their own."""

from PIL import Image

from fas.media.colour import Encoding, encoding_of
from fas.media.origins import Origin, unreadable
from fas.threads import cpu_count


def read_heif(origin: Origin, most_pixels: int) -> tuple[Image.Image, Encoding | None]:
    """The primary image. libheif crops, turns and mirrors it; its EXIF block only repeats that."""
    import pillow_heif

    pillow_heif.options.DECODE_THREADS = min(pillow_heif.options.DECODE_THREADS, cpu_count())
    file = pillow_heif.open_heif(origin.read())
    if file.size[0] * file.size[1] > most_pixels:
        raise unreadable(origin.name, f"its size exceeds limit of {most_pixels} pixels")
    image = file[file.primary_index].to_pillow()
    tags = image.info.get("nclx_profile")
    image.info = {"icc_profile": image.info.get("icc_profile")}
    return image, encoding_of(tags["color_primaries"], tags["transfer_characteristics"]) if tags else None


def avif_tags(origin: Origin) -> tuple[Encoding | None, bytes | None]:
    """The colour code points and the clean aperture, which Pillow neither applies nor tells."""
    from av.stream import Disposition

    from fas.media.packets import opened

    with opened(origin) as container:
        streams = container.streams.video
        primary = next((stream for stream in streams if stream.disposition & Disposition.default), streams[0])
        decoder = primary.cctx
        return encoding_of(decoder.color_primaries, decoder.color_trc), decoder.coded_side_data.get("frame_cropping")
