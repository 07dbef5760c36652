"""An Axolotl file as an experiment, with Axolotl's defaults made explicit."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from raytrain.config import yaml12
from raytrain.config.schema.data import NAMED_TEMPLATES
from raytrain.config.tree import escaped
from raytrain.core.errors import InputError
from raytrain.core.text import brief, listed, read_text

_NO_BEARING = """
model_type tokenizer_type strict dataset_prepared_path dataset_processes dataset_num_proc flash_attention
sdp_attention xformers_attention attn_implementation pad_to_sequence_len eval_sample_packing eval_batch_size
auto_resume_from_checkpoints lora_fan_in_fan_out gradient_checkpointing_kwargs local_rank remove_unused_columns
is_llama_derived_model is_mistral_derived_model lora_mlp_kernel lora_qkv_kernel lora_o_kernel save_safetensors
"""
"""They choose kernels and classes, or tend Axolotl's own caches."""
_RENAMED = {
    "revision_of_model": "model.revision",
    "trust_remote_code": "model.trust_remote_code",
    "tokenizer_config": "data.tokenizer",
    "tokens": "data.special_tokens",
    "tensor_parallel_size": "parallel.tensor",
    "context_parallel_size": "parallel.context",
    "torch_compile": "performance.compile",
    "tf32": "performance.tf32",
    "save_total_limit": "checkpoint.keep",
    "logging_steps": "logging.every",
    "output_dir": "storage",
    "wandb_project": "tracking.wandb.project",
    "wandb_entity": "tracking.wandb.entity",
    "use_tensorboard": "tracking.tensorboard",
    "mlflow_tracking_uri": "tracking.mlflow.tracking_uri",
    "mlflow_experiment_name": "tracking.mlflow.experiment_name",
}
_OF_LORA = {"lora_modules_to_save": "modules_to_save", "lora_model_dir": "pretrained"}
_COLUMNS = {"field": "text", "text_column": "text", "field_messages": "messages", "field_prompt": "prompt"}
_COLUMNS |= {"field_chosen": "chosen", "field_rejected": "rejected"}
_COLUMNS |= {"field_instruction": "prompt", "field_output": "completion"}
_SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant", "constant_with_warmup": "constant"}
_SCHEDULES |= {"cosine_with_min_lr": "cosine", "warmup_stable_decay": "wsd"}
_BETAS = {"dpo": "dpo_beta", "ipo": "dpo_beta", "orpo": "orpo_alpha", "simpo": "rl_beta", "kto": "rl_beta"}
_TABLES = (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".arrow", ".txt", ".gz", ".zst")


def is_axolotl(values: Any) -> bool:
    return isinstance(values, dict) and "base_model" in values and "model" not in values


def converted(file: Path, folder: Path) -> tuple[dict[str, Any], list[str]]:
    """The settings of an experiment that is to lie in `folder`, and a line for each thing that does not carry over."""
    if file.is_file() and file.stat().st_size > yaml12.MAX_BYTES:
        raise InputError(f"{file} is larger than {yaml12.MAX_BYTES // 1024} KiB. Is this the Axolotl file?")
    if not is_axolotl(values := yaml12.read_plain(read_text(file), str(file))):
        raise InputError(f"{file} has no `base_model`, so it is no Axolotl file. Name one.")
    conversion = _Conversion(values, file, folder)
    try:
        return conversion.settings(), conversion.notes
    except (TypeError, ValueError, AttributeError, KeyError, IndexError):
        raise InputError(f"{file}: `{conversion.last_key}` has a value that Axolotl would not take. Fix it.") from None


class _Conversion:
    """Each key is taken out as it is used, so that those which are left can be named."""

    def __init__(self, values: Mapping[str, Any], file: Path, folder: Path) -> None:
        self._left = {key: value for key, value in values.items() if value is not None}
        self._file, self._folder, self._settings = file, folder, dict[str, Any]()
        self.notes: list[str] = []
        self.last_key = ""

    def settings(self) -> dict[str, Any]:
        self._set("seed", self._take("seed", 42))
        for section in (self._model, self._data, self._loss, self._optimizer, self._train, self._running):
            section()
        for theirs, ours in _RENAMED.items():
            self._set(ours, self._take(theirs))
        if isinstance(storage := self._settings.get("storage"), str):
            self._set("storage", self._relative(Path(storage)))
            self.notes.append("output_dir became storage. Give that folder to other commands, as --storage.")
        ignored = {*_NO_BEARING.split(), "use_mlflow"}
        others = (key for key, value in self._left.items() if value not in (False, [], {}) and key not in ignored)
        self.notes += [f"{key}: {brief(self._left[key])[:80]} has no counterpart." for key in others]
        if idle := [key for key in self._left if key in ignored and self._left[key]]:
            self.notes.append(f"{listed(idle, 'and')}: not needed here.")
        return self._settings

    def _model(self) -> None:
        self._set("model", {"type": "hf", "pretrained": self._id_or_path(self._take("base_model"))})
        if self._left.get("adapter") not in ("lora", "qlora"):
            return
        is_quantized = (self._take("adapter") == "qlora") | bool(self._take("load_in_4bit"))
        targets, lora = self._take("lora_target_modules"), {ours: self._take(key) for key, ours in _OF_LORA.items()}
        is_all = self._take("lora_target_linear") or targets == "all-linear"
        lora |= {"rank": self._take("lora_r", 8), "alpha": self._take("lora_alpha", 8)}
        lora |= {"dropout": self._take("lora_dropout", 0.0), "targets": None if is_all else targets}
        for key, value in lora.items():
            self._set(f"model.lora.{key}", self._id_or_path(value) if key == "pretrained" and value else value)
        self._set("model.quantize", "nf4" if is_quantized else None)

    def _data(self) -> None:
        streamed = self._take("pretraining_dataset")
        entries = [{"path": streamed}] if isinstance(streamed, str) else streamed or self._take("datasets")
        if not entries:
            raise InputError(f"{self._file} has no `datasets`. Add some.")
        forms = [str(one.get("type", "completion")) for one in entries]
        kinds = {"text" if form in ("completion", "pretrain") else "chat" for form in forms}
        objective = self._left.get("rl") or self._left.get("reward_model")
        kind = "prompts" if objective == "grpo" else "preference" if objective else min(kinds)
        self.notes += ["datasets: plain text and conversations cannot be mixed."] * (len(kinds) > 1 and not objective)
        self._set("data.type", kind)
        self._sources([self._source(dict(one)) for one in entries])
        self._set("data.seq_len", self._take("sequence_len", 512))
        self._set("data.stream", True if streamed else None)
        if (share := self._take("val_set_size", 0.0)) >= 1:
            self.notes.append(f"val_set_size: {share} rows became a share of 0.01. Set data.val_fraction.")
        self._set("data.val_fraction", share if share < 1 else 0.01)
        if kind == "chat":
            self._set("data.packing", bool(self._take("sample_packing")))
            self._set("data.train_on_prompts", bool(self._take("train_on_inputs")))
        if kind == "text":  # which is always packed, and learned whole
            self._take("sample_packing"), self._take("train_on_inputs")
        else:
            self._template(forms)

    def _sources(self, parts: list[dict[str, Any]]) -> None:
        first = parts[0]
        if all("path" in one and one.get("columns") == first.get("columns") for one in parts):
            paths = [path for one in parts for path in one["path"]]
            parts = [first | {"path": paths if paths[1:] else paths[0]}]
        if parts[1:]:
            self.notes.append("datasets: each gets an equal share of the samples. Set each one's `weight` in data.mix.")
        self._settings["data"] |= {"mix": parts} if parts[1:] else parts[0]
        tests = [self._source(dict(one)) for one in self._left.get("test_datasets", ())]
        if tests and not parts[1:] and all("path" in one for one in tests):
            self._set("data.val_path", [path for one in tests for path in one["path"]])
        elif len(tests) == 1 and tests[0].get("dataset", "") == parts[0].get("dataset") and not parts[1:]:
            self._set("data.val_split", tests[0].get("split", "train"))
        else:
            return
        self._take("test_datasets")

    def _source(self, entry: dict[str, Any]) -> dict[str, Any]:
        named, data_files, form = entry.pop("path"), entry.pop("data_files", None), entry.pop("type", None)
        entry |= form if isinstance(form, dict) else {}
        columns = {ours: entry.pop(key) for key, ours in _COLUMNS.items() if entry.get(key)}
        if data_files and (entry.pop("ds_type", None) or named in ("json", "csv", "parquet")):
            source: dict[str, Any] = {"path": [data_files] if isinstance(data_files, str) else data_files}
        elif named.endswith(_TABLES) or "://" in named:
            source = {"path": [named]}
        else:
            source = {"dataset": self._id_or_path(named), "subset": entry.pop("name", None)}
            entry |= {"data_files": data_files}
            source |= (
                {"split": entry.pop("split")} if str(entry.get("split")).isidentifier() and "split" in entry else {}
            )
        if "path" in source:
            source["path"] = [one if "://" in one else self._relative(Path(one)) for one in source["path"]]
        idle = ("ds_type", "message_field_role", "message_field_content", "message_property_mappings")
        others = (
            key for key, value in entry.items() if value and key not in idle and (key, value) != ("split", "train")
        )
        self.notes += [f"datasets, {named}: {key}: {brief(entry[key])[:80]} has no counterpart." for key in others]
        return {key: value for key, value in (source | {"columns": columns}).items() if value}

    def _template(self, forms: list[str]) -> None:
        stated, own = self._left.get("chat_template"), self._take("chat_template_jinja")
        name = {"phi_3": "phi3"}.get(str(stated), stated)
        if own or name in NAMED_TEMPLATES or str(name).startswith("tokenizer_default"):
            self._take("chat_template")
            self._set("data.chat_template", own or (name if name in NAMED_TEMPLATES else None))
        if not stated and any(form.startswith("alpaca") for form in forms):
            self._set("data.chat_template", "alpaca")
            self.notes.append("type: alpaca: the `alpaca` template does not begin with Axolotl's opening sentence.")

    def _loss(self) -> None:
        name = "reward" if self._take("reward_model") else self._left.get("rl")
        if name == "grpo":
            trl = dict(self._take("trl", {}))
            names, weights = trl.pop("reward_funcs", []), trl.pop("reward_weights", None)
            rewards = [{"type": ":".join(one.rsplit(".", 1))} for one in names]
            rewards = [
                one | {"weight": weight} for one, weight in zip(rewards, weights or [1.0] * len(names), strict=True)
            ]
            loss = {"rewards": rewards, "max_new_tokens": trl.pop("max_completion_length", 256)}
            loss |= {
                key: trl.pop(key, usual) for key, usual in (("num_generations", 8), ("beta", 0.0), ("temperature", 1.0))
            }
            self._left |= {f"trl.{key}": value for key, value in trl.items() if value is not None}
        elif name in _BETAS:
            loss = {"beta": self._take(_BETAS[name], self._take("rl_beta", 0.1))}
            loss |= {"gamma": self._take("simpo_gamma", 0.5)} if name == "simpo" else {}
            sides = ("desirable_weight", "undesirable_weight") if name == "kto" else ()
            loss |= {key: self._take(f"kto_{key}", 1.0) for key in sides}
        elif name == "reward":
            loss = {}
        else:
            return
        self._take("rl")
        self._set("loss", {"type": name, **loss})

    def _optimizer(self) -> None:
        stated, rate = self._take("optimizer", "adamw_torch_fused"), self._take("learning_rate")
        kind = stated if stated in ("sgd", "muon") else "adamw"
        if kind != stated and stated not in ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused"):
            self.notes.append(
                f"optimizer: {stated} became adamw, with fp32 state. performance.offload saves GPU memory."
            )
        self._set("optimizer.type", kind)
        self._set("optimizer.lr", rate and float(rate))
        self._set("optimizer.weight_decay", self._take("weight_decay", 0.0))
        if kind != "sgd":
            self._set("optimizer.betas", [self._take("adam_beta1", 0.9), self._take("adam_beta2", 0.999)])
            self._set("optimizer.eps", float(self._take("adam_epsilon", 1e-8)))
        if (schedule := self._take("lr_scheduler", "cosine")) not in _SCHEDULES:
            self.notes.append(f"lr_scheduler: {schedule} has no counterpart, and became cosine.")
        self._set("lr_scheduler.type", _SCHEDULES.get(schedule, "cosine"))
        if schedule != "constant":
            self._set("lr_scheduler.warmup", self._take("warmup_steps", self._take("warmup_ratio", 0.03)))
        if schedule == "cosine" and rate and (ratio := self._take("cosine_min_lr_ratio")):
            self._set("lr_scheduler.min_lr", float(f"{ratio * float(rate):.12g}"))

    def _train(self) -> None:
        steps, epochs = self._take("max_steps", 0), self._take("num_epochs", 1)
        self._set(*(("train.max_steps", steps) if steps > 0 else ("train.epochs", epochs)))
        micro = self._take("micro_batch_size", 1)
        batch = self._take("batch_size") or micro * self._take("gradient_accumulation_steps", 1)
        each = self._settings.get("loss", {}).get("num_generations", 1)  # Axolotl counts completions
        self._set("train.global_batch_size", max(batch // each, 1))
        self._set("parallel.micro_batch_size", micro if each == 1 else None)
        self._set("train.max_grad_norm", self._take("max_grad_norm", 1.0) or None)
        self.notes.append("train.global_batch_size is that of one GPU. Multiply it by the number that Axolotl ran on.")

    def _running(self) -> None:
        is_sharded = [self._take(key) for key in ("fsdp", "fsdp_config", "deepspeed")]
        self._set("parallel.shard", any(is_sharded) or None)
        half, brain = self._take("fp16"), self._take("bf16", "auto")
        precision = "bf16" if brain is True else "fp16" if half is True else "auto" if brain else "fp32"
        self._set("performance.precision", precision)
        self._set("performance.activation_checkpointing", "full" if self._take("gradient_checkpointing") else "none")
        data = self._settings["data"]
        validates = data["val_fraction"] or data.get("val_path") or data.get("val_split")
        if isinstance(self._left.get("eval_steps"), int) and validates:
            self._set("eval.every", self._take("eval_steps"))
        elif validates and not data.get("stream"):
            self._set("eval.every", "epoch")
            if (count := self._take("evals_per_epoch", 1)) != 1:
                self.notes.append(f"evals_per_epoch: {count} became one. eval.every takes a number of steps.")
        if "eval" in self._settings:
            self._set("train.early_stopping.patience", self._take("early_stopping_patience"))
        if isinstance(self._left.get("save_steps"), int):
            self._set("checkpoint.every", self._take("save_steps"))

    def _take(self, key: str, default: Any = None) -> Any:
        self.last_key = key if key in self._left else self.last_key
        return self._left.pop(key, default)

    def _set(self, key: str, value: Any) -> None:
        *parents, name = key.split(".")
        section = self._settings
        for parent in parents if value is not None else ():
            section = section.setdefault(parent, {})
        section |= {} if value is None else {name: escaped(value)}  # Axolotl does not interpolate

    def _id_or_path(self, name: str) -> str:
        is_path = name.startswith((".", "/", "~")) or Path(name).exists() or (self._file.parent / name).exists()
        return self._relative(Path(name)) if is_path else name

    def _relative(self, path: Path) -> str:
        """Axolotl looks in the current folder, and an experiment beside itself."""
        if (path := path.expanduser()).is_absolute():
            return str(path)
        found = self._file.parent / path if not path.exists() and (self._file.parent / path).exists() else path
        return os.path.join(".", os.path.relpath(found, self._folder))  # noqa: PTH118 - `Path` would drop the dot
