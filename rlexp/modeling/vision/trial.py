"""The sequences with pictures on which the probe tries a miniature."""

from dataclasses import dataclass

import numpy as np
import PIL.Image
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from rlexp.batching.picture_ids import with_picture_ids
from rlexp.files.pictures import Picture
from rlexp.modeling.miniature import text_ids
from rlexp.modeling.vision.processor import Processor
from rlexp.types import Tokens

# Thin ones get few tiles. With unequal sides, the axes of position cannot be mixed up unseen.
_SIZES = (224, 64), (64, 160)


@dataclass(frozen=True)
class PicturePrompt:
    ids: Tokens  # as rlexp has them
    inputs: dict[str, Tensor]  # as the processor gives them to stock transformers

    def inputs_with(self, more: Tensor) -> dict[str, Tensor]:
        """Returns stock's inputs for the prompt and some more tokens of text."""
        length = self.inputs["input_ids"].shape
        longer = {
            name: F.pad(each, (0, len(more)), value=name == "attention_mask")
            for name, each in self.inputs.items()
            if each.shape == length and not name.startswith(("pixel", "image"))
        }
        longer["input_ids"][0, length[1] :] = more
        return self.inputs | longer


def trial_pictures() -> list[Picture]:
    """Returns three pictures of noise. The first and the last have the same size."""
    rng = np.random.default_rng(0)
    pixels = (rng.integers(256, size=(h, w, 3), dtype=np.uint8) for w, h in (*_SIZES, _SIZES[0]))
    return [Picture.of_image(PIL.Image.fromarray(each)) for each in pixels]


def picture_prompts(processor: Processor, miniature: PreTrainedModel) -> list[PicturePrompt]:
    """Returns a prompt with two pictures, and one that begins alike but with another picture.

    Their ids are folded into the vocabulary of the miniature.
    """
    token, (first, second, other) = processor.token, trial_pictures()
    plain, placeholder = text_ids(miniature), miniature.config.image_token_id

    def prompt(text: str, *pictures: Picture) -> PicturePrompt:
        images = [picture.decode() for picture in pictures]
        inputs = processor(text, images)
        is_feature = inputs["input_ids"] == processor.placeholder
        folded = plain.start + inputs["input_ids"] % len(plain)
        inputs["input_ids"] = folded.where(~is_feature, placeholder)
        counts = [(picture, processor.expansion(picture.size).features) for picture in pictures]
        ids = with_picture_ids(tuple(inputs["input_ids"][0].tolist()), placeholder, counts)
        return PicturePrompt(ids, inputs)

    return [prompt(f"a{token}b c{token}d", first, second), prompt(f"a{token}b", other)]
