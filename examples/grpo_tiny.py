"""GRPO from scratch on a CPU, with nothing to download: python examples/grpo_tiny.py"""

import tempfile

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import GRPOConfig, GRPOTrainer

from rollout.trainers.trl import Rollouts

WORDS = "<pad> <eos> <unk> red green blue yellow cherry grass sky lemon".split()  # noqa: SIM905


def tiny_tokenizer():
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        eos_token="<eos>",
        unk_token="<unk>",
        chat_template="{% for message in messages %}{{ message.content }} {% endfor %}",
    )


def tiny_model(tokenizer, seed=0):
    set_seed(seed)
    return LlamaForCausalLM(
        LlamaConfig(
            vocab_size=len(tokenizer),
            hidden_size=64,
            intermediate_size=128,
            num_hidden_layers=2,
            num_attention_heads=4,
            pad_token_id=tokenizer.pad_token_id,
            eos_token_id=tokenizer.eos_token_id,
        )
    )


SETTINGS = {
    "max_steps": 120,
    "learning_rate": 1e-3,
    "lr_scheduler_type": "constant",
    "per_device_train_batch_size": 32,
    "num_generations": 8,
    "max_completion_length": 8,  # the whole episode
    "generation_kwargs": {"max_new_tokens": 1},  # one turn
    "activation_checkpointing": False,
    "use_cpu": True,
    "bf16": False,
    "save_strategy": "no",
    "report_to": "none",
    "logging_steps": 20,
    "disable_tqdm": True,
}


def main():
    tokenizer = tiny_tokenizer()
    # The tiny vocabulary has no words for instructions.
    with Rollouts("builtin:cue", instructions="") as env, tempfile.TemporaryDirectory() as out:
        trainer = GRPOTrainer(
            model=tiny_model(tokenizer),
            processing_class=tokenizer,
            args=GRPOConfig(out, **SETTINGS),
            train_dataset=env.dataset(episodes=1000),
            rollout_func=env,
            reward_funcs=env.reward,
        )
        trainer.train()
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    print("mean reward:", " ".join(f"{reward:.2f}" for reward in rewards))


if __name__ == "__main__":
    main()
