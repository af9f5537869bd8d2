"""`ToolEnvs` shows an env's pictures to a tiny vision model, and trl trains on them."""

import itertools

import pytest
import torch
from transformers import (
    CLIPImageProcessorPil,
    CLIPVisionConfig,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaProcessor,
)
from trl import GRPOConfig

from examples.grpo_tiny import SETTINGS, tiny_model
from rollout import UsageError
from rollout.trainers.trl import ToolEnvs
from tests.support.picture_env import PictureAdapter
from tests.support.trl_rigs import Recording, chat_tokenizer, make_trainer, tool_call

pytestmark = [pytest.mark.timeout(900), pytest.mark.filterwarnings("ignore:You are using")]

ENV, PAD, PATCHES = "local:tests.support.picture_env:Pictures", "<|image_pad|>", 4
SMALL = {
    "max_steps": 1,
    "per_device_train_batch_size": 4,
    "num_generations": 2,
    "max_completion_length": 600,
    "shuffle_dataset": False,
}


def vision_model():
    tokenizer = chat_tokenizer("qwen3_vl")
    tokenizer.add_tokens([PAD], special_tokens=True)
    pixels = CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    processor = LlavaProcessor(
        pixels,
        tokenizer,
        patch_size=8,
        image_token=PAD,
        num_additional_image_tokens=1,
        vision_feature_select_strategy="default",
        chat_template=tokenizer.chat_template,
    )
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlavaConfig(
        vision_config=CLIPVisionConfig(image_size=16, patch_size=8, num_hidden_layers=2, **sizes),
        text_config=tiny_model(tokenizer).config,
        image_token_index=tokenizer.convert_tokens_to_ids(PAD),
    )
    return LlavaForConditionalGeneration(config), processor


class Scripted(Recording):
    """Calls the tool until the episode is over. Every other call has the right word."""

    words = itertools.cycle(["red", "no"])

    def _generate_single_turn(self, prompts, *args, **kwargs):
        tokenizer = self.processing_class.tokenizer
        texts = [
            "done" if "is over" in each else tool_call("act", word=next(self.words))
            for each in map(tokenizer.decode, prompts)
        ]
        return [[*tokenizer.encode(each), tokenizer.eos_token_id] for each in texts], None, None


def trained(env, model, processor, out, tasks):
    settings = SETTINGS | SMALL | {"per_device_train_batch_size": 2 * tasks}
    with ToolEnvs(env, adapter=PictureAdapter, images=True) as envs:
        trainer = Scripted(
            model=model,
            processing_class=processor,
            args=GRPOConfig(str(out), **settings),
            train_dataset=envs.dataset(episodes=tasks, prompt="Look."),
            environment_factory=envs,
        )
        trainer.batches, trainer.losses = [], []
        trainer.train()
    return trainer


def test_each_row_has_its_own_pictures_in_order_and_they_get_a_gradient(tmp_path):
    model, processor = vision_model()
    [patches] = (each for name, each in model.named_parameters() if "patch_embedding" in name)
    before = patches.detach().clone()
    trainer = trained(ENV, model, processor, tmp_path, 2)
    [batch] = trainer.batches
    reds = [[image.getpixel((0, 0))[0] for image in row] for row in batch["images"]]
    assert reds == [[0, 10, 20]] * 2 + [[100, 110, 120]] * 2
    in_prompt, later = (
        batch[key] == model.config.image_token_id for key in ("prompt_ids", "completion_ids")
    )
    assert (in_prompt.sum(1).tolist(), later.sum(1).tolist()) == ([PATCHES] * 4, [2 * PATCHES] * 4)
    assert not batch["tool_mask"][later].any()
    prompt = processor.tokenizer.decode(batch["prompt_ids"][0])
    assert 'Look.\n\n{"picture": "[image]"}' in prompt
    assert [each.episode.reward for each in trainer.environments] == [2, 0, 2, 0]
    assert not torch.equal(before, patches)


@pytest.mark.filterwarnings("ignore:policy_error")
def test_a_corrupt_picture_fails_only_an_episode_that_needs_it(tmp_path):
    trainer = trained(ENV.replace("Pictures", "Corrupt"), *vision_model(), tmp_path, 4)
    outcomes = [each.episode.outcome for each in trainer.environments]
    assert outcomes == ["policy_error"] * 4 + ["done"] * 4  # the third's comes after its last step
    assert trainer.batches[0]["tool_mask"].any(dim=1).tolist() == [False] * 4 + [True] * 4


def test_images_are_refused_for_a_model_that_cannot_see(tmp_path):
    with ToolEnvs(ENV, adapter=PictureAdapter, images=True) as envs:
        hooks = {"tokenizer": chat_tokenizer(), "settings": SMALL, "environment_factory": envs}
        with pytest.raises(UsageError, match="need a vision model"):
            make_trainer(tmp_path, envs.dataset(episodes=2), **hooks).train()
