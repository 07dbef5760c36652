"""Checks of an experiment that need its model or its data."""

from collections.abc import Callable, Iterator

from torch import Tensor

from raytrain.config.layout import Degrees, Layout
from raytrain.config.loader import blaming, check, refusal
from raytrain.config.plan import DataSummary, TensorSplit
from raytrain.config.rules import Conflict, workable_counts
from raytrain.config.rules.data import stream_conflicts
from raytrain.config.schema.base import UserCode
from raytrain.config.schema.experiment import Experiment
from raytrain.config.schema.loss import CrossEntropy, Grpo
from raytrain.config.schema.model import Transformer
from raytrain.config.whole_batch import batch_norm_need
from raytrain.core import usercode
from raytrain.core.errors import InputError
from raytrain.core.text import listed
from raytrain.data.batches import Batches
from raytrain.data.sources import open_source
from raytrain.engine.optim.optimizers import updates_parts_alike
from raytrain.engine.post_training.rewards import Rewards
from raytrain.models.lora import adapted_stacks
from raytrain.tensors.batch import IGNORE, Batch, has_labels
from raytrain.tensors.model_spec import ModelSpec
from raytrain.tensors.module_tensors import ModuleTensors, is_within


def check_against_data(experiment: Experiment, data: DataSummary) -> None:
    model, found = experiment.model, []
    if isinstance(model, Transformer) and model.vocab_size and model.vocab_size < (data.vocab_size or 0):
        found.append(Conflict(("model.vocab_size",), f"is less than the data's {data.vocab_size:,} tokens. Remove it."))
    asks = {
        "every": experiment.eval.every,
        "metrics": experiment.eval.metrics,
        "monitor": experiment.eval.monitor,
        "generations": experiment.eval.generations not in (0, "auto"),
        "at_start": experiment.eval.at_start is True,
    }
    for key in (key for key, is_set in asks.items() if is_set and not data.val_samples):
        hint = "Set data.val_fraction or data.val_samples, return `val` from your dataset, or remove this."
        found.append(Conflict((f"eval.{key}",), f"there is no validation data. {hint}"))
    if experiment.generations and (not data.tokenizer or data.for_encoder_decoder):
        found.append(Conflict(("eval.generations",), "it needs a causal model and a tokenizer. Remove it."))
    if data.is_stream:
        found += stream_conflicts(experiment.data, experiment.train, experiment.eval)
    if (experiment.train.overfit_samples or 0) > data.train_samples:
        found.append(Conflict(("train.overfit_samples",), f"the data has {data.train_samples:,} samples. Lower it."))
    if found:
        raise refusal(experiment, *found)


def check_pretrained(experiment: Experiment, data: DataSummary, sizes: Transformer) -> None:
    """Only now are its sizes known, and they are not the user's to change."""
    if (sizes.vocab_size or 0) < (data.vocab_size or 0) and not experiment.data.adds_tokens:
        raise InputError(
            f"it has {sizes.vocab_size:,} tokens, and the data {data.vocab_size:,}. Use its own tokenizer."
        )
    _check_length(experiment, sizes.max_seq_len)
    check(experiment, model=sizes)


def check_against_model(experiment: Experiment, data: DataSummary, spec: ModelSpec) -> None:
    task = spec.description.get("task")
    if task and task.endswith("classification") and experiment.data.sequence_length and not experiment.task:
        message = "a classifier needs a label for each sample. Give it `classification` data, or your own dataset."
        raise refusal(experiment, Conflict(("data.type", "model.task"), message))
    _check_length(experiment, spec.description.get("max_length"))
    _check_groups(experiment, ModuleTensors(spec.module))
    if task == "causal" and experiment.data.is_user_code and isinstance(experiment.loss, CrossEntropy):
        with blaming(experiment, "data.type"):
            _check_labels_are_shifted(Batches(open_source(experiment, data), experiment).train(step=1))


def _check_length(experiment: Experiment, most: int | None) -> None:
    if most and (experiment.data.sequence_length or 0) > most:
        raise refusal(experiment, Conflict(("data.seq_len",), f"the model reads at most {most:,} tokens. Lower this."))


def _check_groups(experiment: Experiment, tensors: ModuleTensors) -> None:
    taken: set[str] = set()
    for index, group in enumerate(getattr(experiment.optimizer, "groups", ())):
        with blaming(experiment, f"optimizer.groups.{index}.match"):
            if misspelt := [pattern for pattern in group.patterns if not tensors.weights_matching(pattern)]:
                raise InputError(tensors.no_match(misspelt[0]))
            names = {name for pattern in group.patterns for name in tensors.weights_matching(pattern)}
            if not any(tensors[name].requires_grad for name in names - taken):
                raise InputError("all that this matches is frozen, or in an earlier group. Move it up, or remove it.")
            taken |= names


def _check_labels_are_shifted(batch: Batch) -> None:
    """transformers shifts the labels within its models, so its users give them unshifted."""
    inputs, labels = batch.kwargs.get("input_ids", next(iter(batch.args), None)), batch.target
    if not isinstance(inputs, Tensor) or not has_labels(labels) or inputs.shape != labels.shape or inputs.ndim != 2:
        return
    absent = labels == IGNORE
    copies, predicts = (labels == inputs) | absent, (labels[:, :-1] == inputs[:, 1:]) | absent[:, :-1]
    if copies.all() and not predicts.all():
        raise InputError(
            "its labels equal its inputs. Here a label lines up with the output at its place, so the model would learn "
            "to copy. Shift them: input_ids = tokens[:-1] and labels = tokens[1:]."
        )


def check_user_code(experiment: Experiment) -> None:
    """A misspelt name shows here at once, and not after the workers have started."""
    for key, reference in experiment.references().items():
        with blaming(experiment, key):
            usercode.resolve(reference)
    optimizer = experiment.optimizer
    for key, section, given in [("model", experiment.model, []), ("optimizer", optimizer, ["the weights"])]:
        if isinstance(section, UserCode) and (
            why := usercode.signature_mismatch(usercode.resolve(section.type), *given, **section.args)
        ):
            raise refusal(experiment, Conflict((f"{key}.args", f"{key}.type"), f"{section.type} rejects these: {why}."))


def check_rewards(experiment: Experiment, example: Callable[[int], Batch]) -> None:
    if isinstance(experiment.loss, Grpo):
        with blaming(experiment, "loss.rewards"):
            Rewards(experiment.loss).check(example(1).extras["notes"][0]["columns"])


def check_optimizer(experiment: Experiment, degrees: Degrees) -> None:
    optimizer, within_tensors = experiment.optimizer, degrees.tensor > 1 or degrees.shard > 1
    if isinstance(optimizer, UserCode) and (within_tensors or degrees.pipeline > 1):
        with blaming(experiment, "optimizer.type"):
            if not updates_parts_alike(optimizer, within_tensors=within_tensors):
                part = "a part of each tensor" if within_tensors else "only some of the tensors"
                raise InputError(
                    f"on this layout a worker has {part}, and this optimizer then computes another update. "
                    "Use plain data parallelism, or an optimizer that updates each number by itself."
                )


def check_batch_norms(experiment: Experiment, spec: ModelSpec, layout: Layout, tensor: TensorSplit | None) -> None:
    for need in batch_norm_need(experiment, spec.batch_norms):
        need.check(layout, experiment.train.global_batch_size)
        for name in spec.batch_norms:
            if tensor and any(is_within(name, block) for block in tensor.sequence_blocks):
                message = f"the batch norm `{name}` would see only a part of each sequence. Turn it off."
                raise refusal(experiment, Conflict(("parallel.sequence",), message))


def check_profile(experiment: Experiment, workers: int) -> None:
    ranks = experiment.profile.ranks if experiment.profile else "all"
    if ranks != "all" and max(ranks) >= workers:
        message = f"there is no rank {max(ranks)}. Name ranks up to {workers - 1}, or `all`."
        raise refusal(experiment, Conflict(("profile.ranks",), message))


def model_notes(experiment: Experiment, spec: ModelSpec) -> Iterator[str]:
    if spec.built_whole_because:
        yield f"Each worker loads this whole model, in fp32, before it keeps its share: {spec.built_whole_because}."
    lora, module = experiment.model.lora, spec.module
    rates = {"model.dropout": getattr(experiment.model, "dropout", 0), "model.lora.dropout": lora and lora.dropout}
    for key in (key for key, rate in rates.items() if rate and not experiment.loss.allows_dropout):
        yield f"`{experiment.loss.type}` trains without dropout, so there is no use for {key}."
    if experiment.data.needs_loss and experiment.generations and not spec.has_attention_hook:
        yield "This model's attention takes no KV cache, so each token that it writes costs a pass over all before it."
    if lora and lora.dropout and any(adapted_stacks(module)):
        yield "model.lora.dropout is for the linear layers' adapters. As in peft, those of experts have none."
    stacked = set(ModuleTensors(module).weights_within(spec.mixture.layers if spec.mixture else ()))
    frozen = (name for name, weight in module.named_parameters() if not weight.requires_grad and name not in stacked)
    passed_over = [name for name in frozen if ".experts." in name and ".base_layer." not in name]
    if lora and lora.experts and not lora.targets and passed_over:
        yield f"This family's experts, such as `{passed_over[0]}`, take no adapters, and stay frozen."


def idle_settings(experiment: Experiment, layout: Layout, gpu: bool, *, compiles: bool) -> Iterator[str]:
    """The same file may run on one worker and on many, so a setting that the layout leaves idle is no error."""
    parallel, performance, degrees = experiment.parallel, experiment.performance, layout.degrees
    idle = {
        "data": ["shard"] * (parallel.shard is True and degrees.copies == 1),
        "tensor": ["sequence"] * (parallel.sequence is True) + ["tensor_plan"] * bool(parallel.tensor_plan),
        "pipeline": ["schedule"] * (parallel.schedule not in ("1f1b", "auto"))
        + [key for key in ("split", "chunks") if getattr(parallel, key) != "auto"],
    }
    for axis, keys in idle.items():
        if keys and getattr(degrees, axis) == 1:
            yield f"With parallel.{axis} at 1 there is no use for {listed([f'parallel.{key}' for key in keys], 'and')}."
    if experiment.scaling.is_elastic and list(workable_counts(dict(experiment))) == [degrees.workers]:
        yield f"Of scaling.num_workers, this layout and batch allow only {degrees.workers}: it cannot grow or shrink."
    for_compiling = ["dynamic_shapes"] * (performance.dynamic_shapes != "auto")
    if not compiles and (keys := for_compiling + ["compile_logs"] * bool(performance.compile_logs)):
        yield f"Nothing is compiled, so there is no use for {listed([f'performance.{key}' for key in keys], 'and')}."
    if performance.float8 and not gpu:
        yield "A CPU only emulates performance.float8: it rounds as a GPU would, and is slower."
    if performance.offload and not gpu:
        yield "performance.offload saves nothing on a CPU: the same copying runs, within the same memory."
    if performance.compile is True and layout.is_zero_bubble:
        yield f"A compiled backward pass cannot be split, so `{layout.schedule}` has nothing to fill idle time with."
