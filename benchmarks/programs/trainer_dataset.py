"""Trains a tiny language model with Hugging Face's Trainer, on a JSON Lines file that `datasets` loads."""

import sys

from datasets import load_dataset
from transformers import AutoModelForCausalLM, GPT2Config, Trainer, TrainingArguments, set_seed

LEARNING_RATE = 0.01


def encode(sample):
    tokens = list(sample["text"].encode().ljust(32))
    return {"input_ids": tokens, "labels": tokens}


def main():
    arguments = TrainingArguments(
        "output",
        use_cpu=True,
        max_steps=4,
        learning_rate=LEARNING_RATE,
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
        save_strategy="no",
    )
    set_seed(0)
    with arguments.main_process_first():
        samples = load_dataset("json", data_files=sys.argv[1], split="train").map(encode)
    config = GPT2Config(vocab_size=128, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model = AutoModelForCausalLM.from_config(config)
    Trainer(model, arguments, train_dataset=samples).train()
    print(f"result {arguments.process_index} {model.lm_head.weight.abs().sum().item()};")


if __name__ == "__main__":
    main()
