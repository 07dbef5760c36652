"""A run's identity: its *what is learned* keys, and its data's content."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from raytrain.config.defaults import RATE, Defaults, default_in, default_keys, has_default_rate
from raytrain.config.keys import key_at
from raytrain.config.plan import Start
from raytrain.config.schema.data import DataOrigin
from raytrain.config.schema.experiment import LEARNING_KEYS, Experiment
from raytrain.config.schema.sweep import LIMITS
from raytrain.config.sweep.variants import each_option, space_of
from raytrain.config.tree import KeyPath, dotted, flatten, undotted
from raytrain.core.secrets import redact
from raytrain.core.usercode import local_sources

Identity = dict[str, Any]
_CONTENT = "data content"
_START = "starting checkpoint"
CONTENT_CHANGED = "the data's content has changed"
_IN_WORDS = {_CONTENT: CONTENT_CHANGED, _START: "it does not start from the same weights"}
# Where the data lies and how it is read show in its content.
_READING = (*DataOrigin.model_fields, "chat_template", "on_bad_row", "prepare_on", "workers")
_NOT_LEARNING = [
    *(("train", key) for key in ("on_non_finite", "on_spike", "spike_threshold", "spike_lookback")),
    ("loss", "reward_timeout"),
    ("model", "preset"),
    *(("data", key) for key in _READING),
]
_MAY_BE_FOLDERS = (
    "model.pretrained",
    "model.lora.pretrained",
    "model.config",
    "data.tokenizer",
    "loss.teacher",
    "loss.reference",
)
_LENGTHS = ("train.max_steps", "train.epochs", "train.max_tokens")
_UNSET = "unset"
_OPTIONAL = re.compile(r"\+\w+")


def identity_of(experiment: Experiment, data_fingerprint: str) -> Identity:
    public, references = flatten(experiment.public()), experiment.references()
    identity: Identity = {}
    for path, value in flatten(experiment.model_dump(include=set(LEARNING_KEYS))).items():
        key = dotted(path)
        if key in references:
            identity[key] = Path(value).name  # a project may move
        elif key == "loss.rewards":
            identity[key] = _without_folders(public[path])
        elif key == "data.mix":
            identity[key] = value and [part["weight"] for part in value]
        elif key in _MAY_BE_FOLDERS and str(value).startswith("/"):
            name = Path(value).name
            identity[key] = name if redact(name) == name else {"written": redact(name), "digest": slow_digest(name)}
        elif path[:2] not in _NOT_LEARNING and value != {}:
            from_environment = _uses_environment(experiment, path)
            identity[key] = (
                {"written": public[path], "digest": slow_digest(value)} if from_environment else public[path]
            )
    return json.loads(json.dumps(identity | {_CONTENT: data_fingerprint}))


def sweep_identity(experiment: Experiment, data_fingerprint: str) -> Identity:
    """By how its keys are written, since some have a value only in a trial."""
    public = experiment.public()
    ignored = {*_NOT_LEARNING, *(("sweep", limit) for limit in LIMITS)}
    replaced = [one.path for one in space_of(experiment).parameters if one.path not in experiment.source.verbatim]
    identity = {
        dotted(path): _without_folders(value)
        for path, value in flatten({key: public[key] for key in (*LEARNING_KEYS, "sweep") if key in public}).items()
        if path[:2] not in ignored and path not in replaced and value != {}
    }
    if has_default_rate(experiment):  # where trials choose it, that differs from any stated rate
        identity.setdefault(RATE, experiment.source.stored_defaults.get(RATE, "auto"))
    written = json.dumps(identity)
    for name, value in experiment.source.environment.items():
        if re.search(rf"\$\{{\s*env:\s*{re.escape(name)}\b", written):
            identity[f"env:{name}"] = {"written": f"${{env:{name}}}", "digest": slow_digest(value)}
    return json.loads(json.dumps(identity | {_CONTENT: data_fingerprint}))


def starting_at(identity: Identity, start: Start | None) -> Identity:
    return identity | ({_START: f"{start.digest}{', weights only' * start.weights_only}"} if start else {})


def defaults_of(experiment: Experiment, identity: Identity) -> Defaults:
    """The part of the identity that the file left to its defaults."""
    left_out = default_keys(experiment)
    return {key: value for key, value in identity.items() if key in left_out and left_out[key] == value}


def differences(
    stored: Identity, current: Identity, experiment: Experiment, defaults: Defaults | None = None
) -> list[str]:
    """What has changed, in words. A key that the stored run did not know yet had its `defaults`, or else today's."""
    values = experiment.model_dump()
    retyped = {key for key in LEARNING_KEYS if stored.get(f"{key}.type") != current.get(f"{key}.type")}
    unknown = [key for key in current if key not in stored]
    stored = stored | {key: default_in(defaults or {}, key, experiment, _default(key, values)) for key in unknown}
    found = []
    for key in current | stored:
        if key.partition(".")[0] in retyped and key.partition(".")[2] != "type":
            continue
        before, after = stored[key], current[key] if key in current else _default(key, values)
        if key == _CONTENT and is_same_content(before, after):
            continue
        if _comparable(before, after) != _comparable(after, before):
            found.append(_IN_WORDS.get(key) or _change(key, before, after))
    return found


def has_same_keys(stored: Identity, experiment: Experiment) -> bool:
    """Whether nothing differs that can be told without reading the data, the weights or another run."""
    current = (sweep_identity if experiment.sweep else identity_of)(experiment, "")
    current |= {
        key: stored[key]
        for key in (_CONTENT, _START, "model.revision", "model.lora.revision", "loss.revision")
        if key in stored
    }
    return not differences(stored, current, experiment, experiment.source.stored_defaults)


def only_grew(stored: Identity, current: Identity) -> bool:
    """Whether a difference between the two is that the second is longer."""
    return any(
        isinstance(stored.get(key), int | float)
        and isinstance(current.get(key), int | float)
        and stored[key] < current[key]
        for key in _LENGTHS
    )


def data_content(identity: Identity) -> str:
    return str(identity.get(_CONTENT))


def has_same_data(stored: Identity, current: Identity) -> bool:
    return is_same_content(stored.get(_CONTENT), current.get(_CONTENT))


def is_same_content(one: Any, other: Any) -> bool:
    """What follows a `+` in a fingerprint cannot always be told, so it counts only where both have it."""
    one, other = str(one), str(other)
    return one == other if "+" in one and "+" in other else _OPTIONAL.sub("", one) == _OPTIONAL.sub("", other)


def validation_content(info: dict[str, Any], *, has_files_of_its_own: bool) -> str | None:
    """A stored run's `val_fingerprint`. Runs that lack it have that of all their data, which may be the same."""
    return info.get("validation_content", None if has_files_of_its_own else info["identity"].get(_CONTENT))


def optimizer_kind(identity: Identity) -> str | None:
    """Optimizers of one kind keep the same state. None for a sweep whose trials choose."""
    kind = identity.get("optimizer.type")
    return "adam" if kind == "adamw" else kind


def code_digests(experiment: Experiment) -> dict[str, str]:
    """The user's source files by name, each with a digest of its content."""
    variants = [experiment, *(each_option(experiment) if experiment.sweep else ())]
    references = {reference for variant in variants for reference in variant.references().values()}
    files = {file for reference in references for file in local_sources(reference, Path(experiment.working_dir))}
    digests: dict[str, Any] = {file.name: hashlib.sha256() for file in sorted(files)}
    for file in sorted(files):
        digests[file.name].update(file.read_bytes())
    return {name: digest.hexdigest() for name, digest in digests.items()}


def _without_folders(value: Any) -> Any:
    """A project may move, and the content of its files is judged apart."""
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    return Path(value).name if isinstance(value, str) and value.startswith("/") else value


def _uses_environment(experiment: Experiment, path: KeyPath) -> bool:
    node = experiment.source.tree.find(path) if experiment.source.tree else None
    return node is not None and any(leaf.template for _, leaf in node.leaves())


def slow_digest(value: Any) -> str:
    """A value from the environment may be a secret, so it is kept only in a form that is slow to guess from."""
    number_or_value = float(value) if type(value) is int else value
    return hashlib.pbkdf2_hmac("sha256", json.dumps(number_or_value).encode(), b"raytrain", 50_000).hex()


def _comparable(value: Any, other: Any) -> Any:
    if isinstance(value, dict):
        return value["digest"]
    return slow_digest(value) if isinstance(other, dict) else value


def _default(key: str, values: dict[str, Any]) -> Any:
    found = key_at(undotted(key), values)
    if found is None or found.field is None or dotted(found.path) != key or found.field.is_required():
        return _UNSET
    return found.field.get_default(call_default_factory=True)


def _change(key: str, before: Any, after: Any) -> str:
    old, new = (value["written"] if isinstance(value, dict) else value for value in (before, after))
    if old == new:
        return f"{key}: the value of {new} has changed"
    return f"{key}: {' -> '.join(value if isinstance(value, str) else json.dumps(value) for value in (old, new))}"
