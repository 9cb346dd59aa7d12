"""The tokens that each family's processor writes for an image. transformers' processors need torchvision for video."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Pixels = Mapping[str, Any]  # what the image processor makes of one image


class Layout(NamedTuple):
    text: str
    columns: int = 0  # of the grid in which its tokens stand, if the rotary embedding has positions for one


class Markers(NamedTuple):
    image: str  # stands for one token of any image
    start: str
    end: str


class ImageFormat(NamedTuple):
    lay_out: Callable[[Pixels, Markers, Any], Layout]  # which takes the model's config last
    template_writes_start: bool = False  # and not the image token
    processor_options: Mapping[str, Any] = {}


def _qwen3_vl(pixels: Pixels, markers: Markers, config: Any) -> Layout:
    _, rows, columns = (pixels["image_grid_thw"][0] // config.vision_config.spatial_merge_size).tolist()
    return Layout(markers.image * rows * columns, columns)


def _gemma3(pixels: Pixels, markers: Markers, config: Any) -> Layout:
    return Layout(f"\n\n{markers.start}{markers.image * config.mm_tokens_per_image}{markers.end}\n\n")


def _gemma4(pixels: Pixels, markers: Markers, config: Any) -> Layout:
    return Layout(markers.start + markers.image * int(pixels["num_soft_tokens_per_image"][0]) + markers.end)


def _mistral3(pixels: Pixels, markers: Markers, config: Any) -> Layout:
    side = config.vision_config.patch_size * config.spatial_merge_size
    rows, columns = (int(size) // side for size in pixels["image_sizes"][0])
    return Layout("[IMG_BREAK]".join([markers.image * columns] * rows) + "[IMG_END]")


def _idefics3(pixels: Pixels, markers: Markers, config: Any) -> Layout:
    """A large image is shown in tiles, and then whole."""
    vision = config.vision_config
    tile = markers.image * (vision.image_size // vision.patch_size // config.scale_factor) ** 2
    around = "<fake_token_around_image>"
    lines = [
        "".join(f"{around}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(pixels["cols"][0][0])) + "\n"
        for row in range(pixels["rows"][0][0])
    ]
    return Layout("\n".join(filter(None, ["".join(lines), f"{around}<global-img>{tile}{around}"])))


def image_format(config: Any) -> ImageFormat | None:
    match config.model_type:
        case "qwen3_vl" | "qwen3_vl_moe" | "qwen3_5" | "qwen3_5_moe":
            return ImageFormat(_qwen3_vl)
        case "gemma3":
            return ImageFormat(_gemma3, template_writes_start=True, processor_options={"do_pan_and_scan": False})
        case "gemma4" | "gemma4_unified":
            return ImageFormat(_gemma4)
        case "mistral3":
            side = config.vision_config.patch_size * config.spatial_merge_size
            return ImageFormat(_mistral3, processor_options={"patch_size": side})
        case "idefics3" | "smolvlm":
            return ImageFormat(_idefics3, processor_options={"return_row_col_info": True})
    return None
