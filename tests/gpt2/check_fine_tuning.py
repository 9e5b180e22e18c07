#!/usr/bin/env python3
"""Fine-tunes GPT-2 with a preemption and a change of replicas, and checks it with transformers."""

import argparse
import array
import os
import tempfile
from pathlib import Path

import torch
import transformers
from preemption import NO_DROPOUT, TINY, Training, check, write_tokens

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def random_model(**config: object) -> transformers.GPT2LMHeadModel:
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**config))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # the library starts these at 0 or 1, which would hide them
                parameter += model.config.initializer_range * torch.randn_like(parameter)
    return model


def find_model(name: str, scratch: Path) -> Path:
    if name != "tiny":
        return Path(name).resolve(strict=True)
    random_model(**NO_DROPOUT, **TINY).save_pretrained(scratch)
    return scratch


def sequences_of(training: Training) -> torch.Tensor:
    tokens = torch.tensor(array.array("H", training.tokens.read_bytes()).tolist())
    return tokens.unfold(0, training.sequence_length + 1, training.sequence_length)


def loss_of(model: transformers.GPT2LMHeadModel, sequences: torch.Tensor) -> torch.Tensor:
    logits = model(sequences[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), sequences[:, 1:].flatten())


@torch.no_grad()
def library_loss(folder: Path, training: Training, **options: object) -> float:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    if any(report.values()):
        raise AssertionError(f"{folder} does not load cleanly: {report}")
    model.to(training.device).eval()
    sequences = sequences_of(training).to(training.device)
    return sum(loss_of(model, row[None]).item() for row in sequences) / len(sequences)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bin", type=Path, help="the folder that holds limber and gpt2")
    parser.add_argument("--model", default="tiny", help="a folder; by default a tiny random one")
    parser.add_argument("--tokens", type=Path, help="a file of them; by default random ones")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--replicas", type=int, nargs=2, default=[2, 3], metavar=("BEFORE", "AFTER")
    )
    parser.add_argument("--sequence-length", type=int, default=24)
    parser.add_argument("--sequences", type=int, default=10, help="of random tokens")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=30)
    args = parser.parse_args()

    os.environ.pop("LIMBER_DIR", None)
    with tempfile.TemporaryDirectory(prefix="limber-gpt2-") as name:
        scratch = Path(name)
        model = find_model(args.model, scratch / "model")
        tokens = args.tokens or scratch / "tokens.bin"
        if not args.tokens:
            # The tokens after the last whole sequence must not count.
            count = args.sequences * args.sequence_length + 1 + args.sequence_length // 2
            write_tokens(tokens, count, transformers.AutoConfig.from_pretrained(model).vocab_size)
        training = Training(
            args.bin.resolve(),
            model,
            tokens,
            args.sequence_length,
            args.epochs,
            args.batch_size,
            learning_rate=3e-3 if args.model == "tiny" else 1e-4,
            device=args.device,
        )

        def reference(folder: Path) -> float:
            # An output folder must ask for float32 by itself.
            options = {"dtype": torch.float32} if folder == model else {}
            return library_loss(folder, training, **options)

        check(training, *args.replicas, scratch, reference)


if __name__ == "__main__":
    main()
