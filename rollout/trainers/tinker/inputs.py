"""Converts a prompt to Tinker's `ModelInput`, in which each image is a chunk of its own."""

from functools import lru_cache
from typing import Any

from tinker import EncodedTextChunk, ModelInput
from tinker_cookbook.image_processing_utils import get_image_processor
from tinker_cookbook.renderers.base import image_to_chunk

from rollout_transports.errors import UsageError, describe

from ...agents.chat_tokens import ChatTokenizer
from ...agents.images import ImageTokens, open_image
from ...agents.token_model import SampleRequest


class ChunkTokenizer(ChatTokenizer):
    """A `ChatTokenizer` that also makes the chunks that Tinker samples from and trains on."""

    def accept_images(self) -> None:
        """Load the model's image processor. Raises `UsageError` if it has no suitable one."""
        name = self._tokenizer.name_or_path
        try:
            pixels = get_image_processor(name)
        except Exception as error:  # the library raises many kinds
            raise UsageError(
                f"cannot load an image processor for {name} ({describe(error):.300}); use a Qwen "
                "vision model, or leave out images"
            ) from None
        self._chunk = lru_cache(maxsize=1024)(lambda url: image_to_chunk(open_image(url), pixels))
        self.images = ImageTokens(self._tokenizer, pixels, lambda url: self._chunk(url).length)

    def model_input(self, request: SampleRequest) -> Any:
        """Return the request's prompt, with a chunk in place of each image's placeholders."""
        if self.images is None:
            return ModelInput.from_ints(request.prompt)
        parts = self.images.split(request.prompt, request.images)
        chunks = [
            self._chunk(p) if isinstance(p, str) else EncodedTextChunk(tokens=p) for p in parts
        ]
        return ModelInput(chunks=chunks)
