"""Labelled texts and images, and tiny models for them."""

import csv
import random
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from tests.support.experiments import experiment

NAMES = ["007", "None", "=1+1"]
WORDS = ["good", "bad", "fine", "film", "book", "very", "not"]
VIT = {
    "model_type": "vit",
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
VIT |= {"image_size": 8, "patch_size": 4}
RESNET = {"model_type": "resnet", "embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1], "layer_type": "basic"}
SECTIONS = {"optimizer": {"type": "sgd", "lr": 0.1}, "train": {"max_steps": 3, "global_batch_size": 4}}


def tiny_bert(labels):
    """With a head that fits already, so that a plain loop starts from the same weights."""
    torch.manual_seed(0)
    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    sizes |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "initializer_range": 0.3}
    config = transformers.BertConfig(vocab_size=len(vocabulary), id2label=dict(enumerate(labels)), **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained("bert")
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained("bert")


def reviews(problem, count, seed=0):
    chance = random.Random(seed)
    labels = {
        "single": lambda number: NAMES[number % 5 % 3],
        "pairs": lambda number: NAMES[number % 3],
        "multi": lambda number: ";".join(NAMES[number % 2 : number % 3 + 1]),
        "regression": lambda number: f"{number / 7:.2f}",
    }
    texts = ("Text", "text_pair") if problem == "pairs" else ("Text",)
    return [
        {key: " ".join(chance.choices(WORDS, k=chance.randint(1, 9))) for key in texts}
        | {"LABEL": labels[problem](number)}
        for number in range(count)
    ]


def write_csv(file, rows):
    with Path(file).open("w", newline="", encoding="utf-8-sig") as text:
        (writer := csv.DictWriter(text, rows[0], delimiter=";")).writeheader()
        writer.writerows(rows)
    return file


def classifying(problem, *overrides, **data):
    tiny_bert(["value"] if problem == "regression" else NAMES)
    settings = {"type": "classification", "path": write_csv("train.csv", reviews(problem, 12)), "shuffle": False}
    settings |= {"val_path": write_csv("val.csv", reviews(problem, 15, seed=1)), "seq_len": 32}
    settings |= {"label_separator": ";"} if problem == "multi" else {}
    model = {"type": "hf", "pretrained": "./bert"}
    return experiment(*overrides, model=model, data=settings | data, eval={"at_start": False}, **SECTIONS)


def write_images(folder="photos", each=6):
    """Of all kinds of mode and size."""
    chance = np.random.default_rng(0)
    for name in NAMES[:2]:
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        for number in range(each):
            pixels = chance.integers(256, size=(9 + number, 20 - number, 3), dtype=np.uint8)
            mode, ending = [("RGB", "jpg"), ("L", "png"), ("RGBA", "PNG"), ("P", "gif"), ("CMYK", "jpeg")][number % 5]
            Image.fromarray(pixels).convert(mode).save(Path(folder, name, f"{number}.{ending}"))
    Path(folder, NAMES[0], "Thumbs.db").write_bytes(b"\0")
    return folder


def on_images(config, *overrides, **data):
    torch.manual_seed(0)
    made = transformers.AutoConfig.for_model(**config, id2label=dict(enumerate(NAMES[:2])))
    transformers.AutoModelForImageClassification.from_config(made).save_pretrained("vision")
    transformers.ViTImageProcessorPil(size={"height": 8, "width": 8}, image_mean=[0.4] * 3).save_pretrained("vision")
    settings = {"type": "images", "path": write_images(), "shuffle": False, "val_fraction": 0} | data
    return experiment(*overrides, model={"type": "hf", "pretrained": "./vision"}, data=settings, **SECTIONS)
