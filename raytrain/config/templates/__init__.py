"""What `raytrain init` writes: an experiment, and a few examples of its data, so that it works as it is."""

import io
import json
from collections.abc import Callable
from importlib.resources import files
from itertools import product
from typing import Any

from raytrain.core.errors import InputError
from raytrain.core.text import did_you_mean, listed

_PREFERENCE_LOSSES = ("dpo", "ipo", "simpo", "orpo", "kto", "reward")
NAMES = ("text", "stream", "chat", *_PREFERENCE_LOSSES, "distill", "contrastive", "grpo", "classification", "images")
_BY_DATA_TYPE = {"preference": "dpo", "pairs": "contrastive", "embeddings": "contrastive", "prompts": "grpo"}
_SUMS = [(f"What is {one} plus {other}?", one + other) for one, other in product(range(2, 8), range(10, 16))]


def template(name: str) -> tuple[str, dict[str, bytes]]:
    """The experiment's text, and the files that it names."""
    if (name := _BY_DATA_TYPE.get(name, name)) not in NAMES:
        raise InputError(f"There is no template `{name[:40]}`. Use {listed(NAMES)}.{did_you_mean(name, NAMES)}")
    kind = "preference" if name in _PREFERENCE_LOSSES else name
    text = (files(__name__) / f"{kind}.yaml").read_text("utf-8").replace("{type: dpo}", f"{{type: {name}}}")
    return text, _examples(kind)


def _examples(kind: str) -> dict[str, bytes]:
    def said(role: str, text: object) -> list[dict[str, str]]:
        return [{"role": role, "content": str(text)}]

    rows: dict[str, Callable[[str, int], dict[str, Any]]] = {
        "chat": lambda asked, total: {"messages": said("user", asked) + said("assistant", total)},
        "contrastive": lambda asked, total: {"anchor": asked, "positive": f"{asked[8:-1]} makes {total}."},
        "grpo": lambda asked, total: {"prompt": said("user", asked), "answer": str(total)},
        "preference": lambda asked, total: {
            "prompt": said("user", asked),
            "chosen": said("assistant", total),
            "rejected": said("assistant", total + 1),
        },
    }
    if kind in rows:
        lines = "".join(json.dumps(rows[kind](*one)) + "\n" for one in _SUMS)
        code = {"rewards.py": (files(__name__) / "rewards.py").read_bytes()} if kind == "grpo" else {}
        return {"examples.jsonl": lines.encode()} | code
    if kind == "classification":
        pairs = (f"{asked},question\n{asked[8:-1]} makes {total}.,statement\n" for asked, total in _SUMS)
        return {"examples.csv": f"text,label\n{''.join(pairs)}".encode()}
    shapes = product(("ellipse", "rectangle"), range(12)) if kind == "images" else ()
    return {f"examples/{shape}/{number}.png": _picture(shape, number) for shape, number in shapes}


def _picture(shape: str, number: int) -> bytes:
    from PIL import Image, ImageDraw

    image, content = Image.new("RGB", (64, 64), "white"), io.BytesIO()
    getattr(ImageDraw.Draw(image), shape)((4 + number, 16 - number, 44 + number, 56), f"hsl({30 * number}, 80%, 40%)")
    image.save(content, "png")
    return content.getvalue()
