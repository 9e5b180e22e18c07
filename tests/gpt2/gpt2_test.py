"""The GPT-2 example against transformers, on tiny models. usage: gpt2_test.py BIN [TEST...]"""

import array
import json
import os
import signal
import subprocess
import sys
import tempfile
import unittest
from dataclasses import replace
from pathlib import Path

import safetensors.torch
import tokenizers
import torch
import transformers
from check_fine_tuning import library_loss, loss_of, random_model, sequences_of
from preemption import (
    LOSS_TOLERANCE,
    NO_DROPOUT,
    STOPPED,
    TINY,
    Training,
    inspect,
    last_line,
    run,
    write_tokens,
)

BIN = Path(sys.argv.pop(1)).resolve()
TEXT_TO_TOKENS = Path(__file__).parents[2] / "examples/gpt2/text_to_tokens.py"
LENGTH = 16
SEQUENCES = 7


class Gpt2Test(unittest.TestCase):
    def setUp(self) -> None:
        self.scratch = Path(self.enterContext(tempfile.TemporaryDirectory(prefix="limber-gpt2-")))
        self.model = self.scratch / "model"
        self.weights = self.model / "model.safetensors"
        self.tokens = self.scratch / "tokens.bin"
        self.output = self.scratch / "output"
        self.job = self.scratch / "job"
        write_tokens(self.tokens, (SEQUENCES + 1) * LENGTH, TINY["vocab_size"])
        self.evaluation = Training(BIN, self.model, self.tokens, LENGTH, epochs=0)
        self.training = replace(self.evaluation, epochs=2, learning_rate=1e-2)
        self.make_model()

    def make_model(self, **config: object) -> None:
        random_model(**(TINY | config)).save_pretrained(self.model)

    def edit_config(self, **fields: object) -> None:
        file = self.model / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | fields))

    def loss(self, training: Training, *more: object) -> float:
        return last_line(run(*training.command(*more)))["loss"]

    def assert_library_gets(self, loss: float, folder: Path) -> None:
        self.assertAlmostEqual(loss, library_loss(folder, self.evaluation), delta=LOSS_TOLERANCE)


class Loading(Gpt2Test):
    def test_honours_each_field_that_changes_the_maths(self) -> None:
        for fields in (
            {"n_inner": 40},
            {"n_head": 4},
            {"vocab_size": 256},
            {"layer_norm_epsilon": 0.1},
            {"activation_function": "gelu"},
            {"activation_function": "gelu_fast"},
            {"activation_function": "gelu_pytorch_tanh"},
            {"activation_function": "relu"},
            {"scale_attn_weights": False},
            {"scale_attn_by_inverse_layer_idx": True},
            {"reorder_and_upcast_attn": True},
            {"tie_word_embeddings": False},
        ):
            with self.subTest(fields):
                self.make_model(**fields)
                ours = self.loss(self.evaluation, "--output", self.output)
                # Tighter than elsewhere, to tell the two kinds of GELU apart.
                self.assertAlmostEqual(ours, library_loss(self.model, self.evaluation), delta=5e-6)
                self.assert_library_gets(ours, self.output)

    def test_reads_the_second_names_of_sizes(self) -> None:
        self.edit_config(num_attention_heads=4)
        self.assert_library_gets(self.loss(self.evaluation), self.model)

    def test_reads_each_published_layout(self) -> None:
        wanted = library_loss(self.model, self.evaluation)
        usual = safetensors.torch.load(self.weights.read_bytes())
        bare = {name.removeprefix("transformer."): tensor for name, tensor in usual.items()}
        masks = {"h.0.attn.bias": torch.ones(1, 1, 32, 32), "h.1.attn.masked_bias": torch.ones(())}
        head = {"lm_head.weight": bare["wte.weight"].clone()}
        for layout, tensors in {
            "no prefix, and masks": bare | masks,
            "prefixed masks": usual | {"transformer." + name: m for name, m in masks.items()},
            "the tied weight twice": usual | head,
            "it as the head only": {k: v for k, v in usual.items() if "wte" not in k} | head,
        }.items():
            with self.subTest(layout):
                safetensors.torch.save_file(tensors, self.weights)
                self.assertAlmostEqual(self.loss(self.evaluation), wanted, delta=LOSS_TOLERANCE)

    def test_half_precision_weights_come_out_as_float32(self) -> None:
        random_model(**TINY).bfloat16().save_pretrained(self.model)
        self.assert_library_gets(self.loss(self.training, "--output", self.output), self.output)

    def test_a_config_alone_starts_from_random_weights(self) -> None:
        self.edit_config(initializer_range=0.02)
        self.weights.unlink()
        self.loss(self.evaluation, "--output", self.output)
        fresh = transformers.GPT2LMHeadModel(transformers.AutoConfig.from_pretrained(self.model))
        for name, ours in safetensors.torch.load_file(self.output / "model.safetensors").items():
            theirs = fresh.get_parameter(name).detach()
            torch.testing.assert_close(ours.norm(), theirs.norm(), rtol=0.15, atol=0, msg=name)

    def test_more_replicas_than_sequences_get_the_same_loss(self) -> None:
        write_tokens(self.tokens, LENGTH + 1, TINY["vocab_size"])
        self.assert_library_gets(
            last_line(run(*self.evaluation.job(2, self.job)))["loss"], self.model
        )


class FineTuning(Gpt2Test):
    def test_is_adamw_with_warm_up_decay_and_clipping(self) -> None:
        self.make_model(**NO_DROPOUT)
        steps, peak = 50, 3e-3
        model = transformers.GPT2LMHeadModel.from_pretrained(self.model)
        groups = [
            {"params": [p for p in model.parameters() if p.dim() == rank], "weight_decay": decay}
            for rank, decay in ((2, 0.1), (1, 0.0))
        ]
        adamw = torch.optim.AdamW(groups, betas=(0.9, 0.95))
        for step in range(steps):
            for group in adamw.param_groups:
                group["lr"] = peak * min(1, (step + 1) / (0.05 * steps)) * (1 - step / steps)
            adamw.zero_grad()
            loss_of(model, sequences_of(self.training)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            adamw.step()
        wanted = loss_of(model, sequences_of(self.training)).item()

        # With the whole file in each step, the order does not matter.
        training = replace(self.training, epochs=steps, batch_size=SEQUENCES, learning_rate=peak)
        ours = self.loss(training, "--max-local-batch-size", 3)
        self.assertAlmostEqual(ours, wanted, delta=LOSS_TOLERANCE)

    def test_each_dropout_takes_effect(self) -> None:
        self.edit_config(**NO_DROPOUT)
        without = self.loss(self.training)
        for name in NO_DROPOUT:
            self.edit_config(**(NO_DROPOUT | {name: 0.5}))
            self.assertGreater(self.loss(self.training), without + 0.01, name)

    def test_the_batch_may_adapt(self) -> None:
        training = replace(self.training, epochs=40, batch_size=2)
        printed = run(*training.job(1, self.job, "--max-batch-size", 6, "--output", self.output))
        self.assert_library_gets(last_line(printed)["loss"], self.output)
        self.assertEqual(inspect(training, self.job)["loaders"]["train"]["max_batch_size"], 6)

    def test_a_stop_during_the_last_evaluation_loses_nothing(self) -> None:
        write_tokens(self.tokens, 20_000 * LENGTH, TINY["vocab_size"])
        command = self.training.command("--output", self.output)
        environment = os.environ | {"LIMBER_DIR": str(self.job), "LIMBER_LIMIT_STEPS": "3"}
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as job:
            while job.poll() is None and not any(self.job.glob("checkpoints/gen-*")):
                os.sched_yield()  # until the save that ends the training
            job.send_signal(signal.SIGTERM)
        self.assertEqual(job.returncode, STOPPED)
        self.assertFalse(self.output.exists())
        resumed = run("env", f"LIMBER_DIR={self.job}", "LIMBER_LIMIT_STEPS=3", *command)
        self.assertEqual(
            last_line(resumed), last_line(run("env", "LIMBER_LIMIT_STEPS=3", *command))
        )


class Output(Gpt2Test):
    def test_text_goes_in_and_the_tokenizer_comes_out(self) -> None:
        text = "Où est la plume de ma tante?\r\n" * 20
        trained = tokenizers.ByteLevelBPETokenizer()
        trained.train_from_iterator(
            [text], 300, special_tokens=["<|endoftext|>"], show_progress=False
        )
        trained.save_model(str(self.model))
        self.make_model(vocab_size=300)
        (self.scratch / "text").write_bytes(text.encode())
        run(sys.executable, TEXT_TO_TOKENS, self.model, self.scratch / "text", self.tokens)
        run(*self.training.command("--output", f"{self.scratch}/new/parent/"))
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.scratch / "new/parent")
        self.assertEqual(
            tokenizer.decode(array.array("H", self.tokens.read_bytes()).tolist()), text
        )
        self.assertEqual(os.listdir(self.scratch / "new"), ["parent"])

    def test_a_second_run_replaces_the_model_and_nothing_else(self) -> None:
        self.loss(self.evaluation, "--output", self.output)
        (self.output / "notes").write_text("mine")
        before = sorted(os.listdir(self.output))
        self.assert_library_gets(self.loss(self.training, "--output", self.output), self.output)
        self.assertEqual(sorted(os.listdir(self.output)), before)

    def test_a_write_that_fails_leaves_no_folder(self) -> None:
        (self.model / "vocab.json").mkdir()
        command = self.evaluation.command("--output", self.output)
        self.assertEqual(subprocess.run(command, capture_output=True).returncode, 1)
        self.assertFalse(self.output.exists())
        (self.model / "vocab.json").rmdir()
        run(*command)
        self.assertEqual(sorted(os.listdir(self.scratch)), ["model", "output", "tokens.bin"])


class BadInput(Gpt2Test):
    def assert_refused(self, message: str, *more: object, **changes: object) -> None:
        command = replace(self.training, **changes).command(*more)
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        self.assertIn(message, done.stderr)
        self.assertEqual((done.returncode, done.stdout), (2, ""))

    def test_tokens(self) -> None:
        self.assert_refused("none': No such file", tokens=self.scratch / "none")
        self.assert_refused("not a regular file", tokens=self.scratch)
        for contents, message in (
            (bytes(101), "it has 101 bytes"),
            (b"", "it has 0 tokens"),
            (bytes(2 * LENGTH), "it has 16 tokens, but one sequence of --sequence-length 16 needs"),
            (bytes(2 * 70_000) + bytes([211, 0]), "token 70000 is 211, but must be below"),
        ):
            self.tokens.write_bytes(contents)
            self.assert_refused(message)

    def test_flags(self) -> None:
        self.assert_refused("is 33, but must be from 1 to the model's n_pos", sequence_length=33)
        self.assert_refused("--sequence-length is 0", sequence_length=0)
        self.assert_refused("--epochs", epochs=-1)
        self.assert_refused("--learning-rate", learning_rate="nan")
        self.assert_refused("batch_size is 0", batch_size=0)
        self.assert_refused("--device", device="tpu")
        self.assert_refused("finds no GPU", device="cuda")
        self.assert_refused("it is the --model folder", "--output", f"{self.model}/")
        self.assert_refused("cannot write --output", "--output", self.tokens)

    def test_config(self) -> None:
        file = self.model / "config.json"
        good = file.read_text()
        for name, value in (
            ("model_type", "llama"),
            ("add_cross_attention", True),
            ("pruned_heads", {"0": [1]}),
            ("activation_function", "silu"),
            ("n_head", 5),
            ("n_layer", 0),
            ("n_embd", "32"),
            ("attn_pdrop", 1.5),
            ("tie_word_embeddings", "no"),
        ):
            file.write_text(json.dumps(json.loads(good) | {name: value}))
            self.assert_refused(f"{name} is {json.dumps(value, separators=(',', ':'))}, but must")
        # More than the address space, so it is refused however the system overcommits.
        file.write_text(json.dumps(json.loads(good) | {"vocab_size": 1 << 24, "n_embd": 1 << 22}))
        self.assert_refused("that config.json describes cannot be made")
        file.write_text(good[:50])
        self.assert_refused("config.json': [json.exception.parse_error")
        self.assert_refused("config.json': No such file", model=self.scratch)

    def test_weights(self) -> None:
        self.edit_config(n_layer=3)
        self.assert_refused("transformer.h.2.ln_1.weight")
        self.edit_config(n_layer=2, tie_word_embeddings=False)
        self.assert_refused("lm_head.weight")
        self.weights.write_bytes(self.weights.read_bytes()[:-1])
        self.assert_refused("model.safetensors")
        self.weights.unlink()
        for name in ("pytorch_model.bin", "model.safetensors.index.json", "tf_model.h5"):
            (self.model / name).touch()
            self.assert_refused(f"has {name}, but the weights must be in one model.safetensors")
            (self.model / name).unlink()
        self.weights.symlink_to("nowhere")
        self.assert_refused("model.safetensors")


if __name__ == "__main__":
    unittest.main()
