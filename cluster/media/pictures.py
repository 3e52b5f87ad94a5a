"""From a picture's file to what a person would see of it: upright, in sRGB, on white."""

import contextlib
import io
import warnings
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageCms, ImageOps

from polystage.cluster.core.errors import InvalidRequest, RequestError

MOST_PIXELS = 64_000_000
MOST_ASPECT = 200
_FORMATS = ["PNG", "JPEG", "WEBP", "GIF"]
_SRGB = ImageCms.createProfile("sRGB")

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # our own limit is lower


def check_shape(width: int, height: int, param: str) -> None:
    if width * height > MOST_PIXELS:
        raise InvalidRequest(
            f"{param} is {width} by {height}, over the limit of {MOST_PIXELS:,} pixels. Scale it down.", param
        )
    if max(width, height) > MOST_ASPECT * min(width, height) or not width:
        message = f"{param} is {width} by {height}, but the limit is one side {MOST_ASPECT} times the other. Crop it."
        raise InvalidRequest(message, param)


def is_picture(data: bytes) -> bool:
    """Whether it begins as one of the formats does."""
    return data.startswith((b"\x89PNG", b"\xff\xd8", b"GIF8")) or data[8:12] == b"WEBP"


def count_pixels(data: bytes, param: str) -> int:
    """From the header alone."""
    with _opened(data, param) as image:
        return image.width * image.height


def read_picture(data: bytes, param: str) -> Image.Image:
    """Of an animation, this gives the first frame."""
    with _opened(data, param) as image:
        image.load()
    with contextlib.suppress(Exception):  # viewers ignore damaged metadata too
        ImageOps.exif_transpose(image, in_place=True)
    return _visible(image)


@contextlib.contextmanager
def _opened(data: bytes, param: str) -> Iterator[Image.Image]:
    """Its size is checked before anything is decoded."""
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        check_shape(*image.size, param)
        yield image
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise InvalidRequest(f"{param} is over the limit of {MOST_PIXELS:,} pixels. Scale it down.", param) from None
    except Exception:  # each decoder has its own ways to fail
        raise InvalidRequest(
            f"{param} is corrupt, or is not PNG, JPEG, WebP or GIF. Save it as one of those.", param
        ) from None


def _visible(image: Image.Image) -> Image.Image:
    profile, alpha = image.info.get("icc_profile"), None
    if image.mode.startswith("I"):  # converting would clip at 255, which leaves it white
        values = np.asarray(image)
        if "transparency" in image.info:
            alpha = Image.fromarray(values != image.info["transparency"])
        image = Image.fromarray((values >> 8).astype(np.uint8))
    elif image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("L", "LA") else "RGBA")
        alpha, image = image.getchannel("A"), image.convert(image.mode[:-1])
    if profile:
        image = _in_srgb(image if image.mode in ("L", "RGB", "CMYK") else image.convert("RGB"), profile)
    image = image.convert("RGB")
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha) if alpha else image


def _in_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "sRGB" in (source.profile.profile_description or ""):
            return image
        return ImageCms.profileToProfile(image, source, _SRGB, outputMode="RGB") or image
    except (OSError, ValueError, ImageCms.PyCMSError):
        return image
