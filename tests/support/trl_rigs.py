"""Real GRPO trainers around tiny models, and scripted generation for them."""

import json
import re
from importlib.resources import files

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

from examples.grpo_tiny import SETTINGS, tiny_model, tiny_tokenizer
from rollout_envs.builtin.cue import ANSWERS

torch.set_num_threads(1)


def chat_tokenizer(template="qwen2_5"):
    """One token per byte, under a real chat template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    raw = Tokenizer(models.BPE({each: i for i, each in enumerate(alphabet)}, []))
    raw.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    raw.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=raw,
        pad_token="<|endoftext|>",
        eos_token="<|im_end|>",
        chat_template=(files("trl") / "chat_templates" / f"{template}.jinja").read_text(),
    )
    tokenizer.add_tokens(["<|im_start|>"], special_tokens=True)
    return tokenizer


class Recording(GRPOTrainer):
    """Keeps each batch as it goes to the loss. `script(text)` stands in for the model's turns."""

    script = None

    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        self.batches.append({**batch, "rows": inputs})
        return batch

    def _compute_loss(self, model, inputs):
        self.losses += [inputs] * model.training
        return super()._compute_loss(model, inputs)

    def _generate_single_turn(self, prompts, *args, **kwargs):
        if self.script is None:
            return super()._generate_single_turn(prompts, *args, **kwargs)
        written = scripted(self.script)(prompts, self)[0]
        return [each[: self.max_completion_length] for each in written], None, None

    def logged(self, name):
        return [entry[name] for entry in self.state.log_history if name in entry]


def make_trainer(out, dataset, *, tokenizer=None, script=None, settings=None, seed=0, **hooks):
    tokenizer = tokenizer or tiny_tokenizer()
    config = GRPOConfig(str(out), **{**SETTINGS, "logging_steps": 1, **(settings or {})})
    trainer = Recording(
        model=tiny_model(tokenizer, seed),
        processing_class=tokenizer,
        args=config,
        train_dataset=dataset,
        **hooks,
    )
    trainer.script, trainer.batches, trainer.losses = script, [], []
    trainer.callback_handler.callbacks[:] = trainer.callback_handler.callbacks[:1]  # no printing
    return trainer


def trained_tokens(trainer):
    """Each token that the loss counted, after all those before it, with its advantage."""
    found = []
    for batch in trainer.losses:
        for row, at in (batch["completion_mask"] * batch["tool_mask"]).nonzero().tolist():
            prompt = batch["prompt_ids"][row][batch["prompt_mask"][row].bool()].tolist()
            tokens = (*prompt, *batch["completion_ids"][row, : at + 1].tolist())
            found.append((tokens, batch["advantages"][row, at].item()))
    return sorted(found)


def scripted(script):
    """A `generate` whose every turn is `script(the prompt's text)` and then the end token."""

    def generate(prompts, trainer):
        tokenizer = trainer.processing_class
        texts = [script(tokenizer.decode(prompt)) for prompt in prompts]
        return [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts], None

    return generate


def cues_in(text):
    return re.findall(rf"\b({'|'.join(ANSWERS)})\b", text)


def right_word(text):
    return ANSWERS[cues_in(text)[-1]]


def tool_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def tools_shown(prompt):
    """The tools in a prompt that Qwen's template has rendered, by name."""
    lines = prompt.split("<tools>\n")[1].split("\n</tools>")[0].splitlines()
    tools = [json.loads(line)["function"] for line in lines]
    return {tool["name"]: tool for tool in tools}


def three_right_calls(text):
    made = text.count("<tool_response>")
    return "done" if made == 3 else tool_call("act", word=right_word(text))
