"""Teaches a tiny BERT to tell low tokens from high ones, with Hugging Face's Trainer. It downloads nothing.

rankrun -n 2 examples/hf_trainer.py
"""

import tempfile

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed


def make_samples(count):
    labels = torch.arange(count) % 2
    tokens = torch.randint(1, 16, (count, 8)) + 16 * labels[:, None]
    return [{"input_ids": row, "labels": label} for row, label in zip(tokens, labels, strict=True)]


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def main(folder):
    set_seed(0)
    config = BertConfig(
        vocab_size=32, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
    )
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=40,
        learning_rate=0.01,
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
        save_strategy="no",
    )
    model = BertForSequenceClassification(config)
    trainer = Trainer(model, arguments, train_dataset=make_samples(256), compute_metrics=accuracy)
    trainer.train()
    metrics = trainer.evaluate(make_samples(64))

    weights = trainer.accelerator.gather(model.classifier.weight.detach()[None])
    assert (weights == weights[0]).all(), "the ranks' models differ"
    assert metrics["eval_accuracy"] == 1
    if trainer.is_world_process_zero():
        print(f"result on {len(weights)} ranks: loss {metrics['eval_loss']:.6f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
