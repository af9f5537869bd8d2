"""What verl's workers import in its tests: a stand-in for its servers, and ways to look inside."""

import json
from dataclasses import replace
from types import MethodType

from verl.workers.rollout.replica import TokenOutput

from rollout.trainers.verl import worker as our_worker
from tests.support import token_player

CONTEXT = 1000
asked = []
"""The prompt and the images of each request in this process."""
_rest = {}  # of each aborted turn


class Servers:
    async def generate(self, request_id, *, prompt_ids, sampling_params, **images):
        asked.append((prompt_ids, images))
        most = sampling_params["max_tokens"]
        assert len(prompt_ids) + most < CONTEXT and sampling_params["logprobs"]
        assert token_player.tokenizer().eos_token_id in sampling_params["stop_token_ids"]
        text = token_player.tokenizer().decode(prompt_ids)
        salt = len(asked) if "VARY" in text else request_id  # a branch has its parent's id
        ids, logprobs = token_player.reply(prompt_ids, salt, most)
        is_aborted, version = "ABORT" in text and request_id not in _rest, 5
        if is_aborted:  # half way through each turn
            _rest[request_id], ids, logprobs = (ids[4:], logprobs[4:]), ids[:4], logprobs[:4]
        elif "ABORT" in text:
            (ids, logprobs), version = _rest.pop(request_id), 6
        elif "EMPTY" in text:
            ids = logprobs = []
        if "json_schema" in sampling_params:  # as SGLang would hold the reply to it
            assert json.loads(sampling_params["json_schema"])["required"] == ["guess"]
            ids = token_player.tokenizer().encode('{"guess": 50}<|im_end|>')
            logprobs = [0.0] * len(ids)
        return TokenOutput(
            token_ids=ids,
            log_probs=logprobs,
            stop_reason="aborted" if is_aborted else "completed",
            extra_fields={"min_global_steps": version - 1, "max_global_steps": version},
        )


def take_played(worker):
    taken, token_player.played[:] = token_player.played[:], []
    return taken


def stop_ids_for_a_base_model(worker, env):
    own, worker.tokenizer = worker.tokenizer, token_player.base_tokenizer()
    generation, worker.model_config.generation_config.eos_token_id = (
        worker.model_config.generation_config.eos_token_id,
        None,
    )
    try:
        player = our_worker.GroupPlayer(worker, env.settings)
        player.connection.thread.close()
        return player.tokenizer.stop_ids
    finally:
        worker.tokenizer, worker.model_config.generation_config.eos_token_id = own, generation


def take_asked(worker):
    taken, asked[:] = asked[:], []
    return taken


def vision_processor():
    """Qwen2-VL's, as verl's `hf_processor` sets it up, less the videos that need torchvision."""
    from transformers import Qwen2VLConfig, Qwen2VLImageProcessorPil, Qwen2VLModel, Qwen2VLProcessor

    class WithoutVideo(Qwen2VLProcessor):
        def check_argument_for_proper_class(self, name, argument):
            pass

    tokenizer = token_player.vision_tokenizer()
    made = WithoutVideo(Qwen2VLImageProcessorPil(), tokenizer, None, tokenizer.chat_template)
    made.config = Qwen2VLConfig(image_token_id=made.image_token_id)
    for name in ("get_rope_index", "get_vision_position_ids"):
        setattr(made, name, MethodType(getattr(Qwen2VLModel, name), made))
    return made


def use_vision_model(worker, wanted):
    model = worker.model_config
    worker.processor = vision_processor() if wanted else model.processor
    worker.tokenizer = worker.processor.tokenizer if wanted else model.tokenizer


def use_engine(worker, name):
    worker.rollout_config = replace(worker.rollout_config, name=name)


def close_pool(worker):
    if hasattr(our_worker, "_player"):
        our_worker._player.connection.thread.close()
