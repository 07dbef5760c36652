"""`transformers.Trainer` on its own GPT-2 of the same sizes, with every setting that costs time turned off."""

import tempfile

import transformers

from benchmarks.peers.common import Setup


def main() -> None:
    setup = Setup.from_command_line()
    sizes, data, train = setup.experiment.model, setup.experiment.data, setup.experiment.train

    class Timing(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_) -> None:
            setup.step_done(state.global_step)

    config = transformers.GPT2Config(
        **{"n_layer": sizes.layers, "n_head": sizes.heads, "n_embd": sizes.hidden},
        **{"vocab_size": data.vocab_size, "n_positions": data.seq_len, "bos_token_id": 0, "eos_token_id": 0},
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
        activation_function="gelu_pytorch_tanh",
        use_cache=False,
    )
    rows = setup.tokens(train.max_steps * train.global_batch_size)[:, 1:].cpu()
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=train.max_steps,
            per_device_train_batch_size=train.global_batch_size // setup.workers,
            learning_rate=setup.experiment.optimizer.lr,
            max_grad_norm=train.max_grad_norm,
            optim="adamw_torch_fused",
            bf16=setup.experiment.performance.precision == "bf16",
            **({} if setup.mode == "eager" else {"torch_compile": True, "torch_compile_mode": setup.mode}),
            use_cpu=setup.device.type == "cpu",
            ddp_backend="gloo" if setup.device.type == "cpu" and setup.workers > 1 else None,
            ddp_find_unused_parameters=False,
            logging_strategy="no",
            logging_nan_inf_filter=False,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        model, samples = transformers.GPT2LMHeadModel(config), [{"input_ids": row, "labels": row} for row in rows]
        trainer = transformers.Trainer(model, arguments, train_dataset=samples, callbacks=[Timing()])
        assert arguments.world_size == setup.workers
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


if __name__ == "__main__":
    main()
