"""One of two ranks that time torch_bench's steps under DistributedDataParallel.

usage: torch_ddp.py mlp|conv|transformer STEPS BUCKET_MIB, with LIMBER_RANK and LIMBER_DIR set
"""

import importlib
import json
import math
import os
import sys
import time
from collections.abc import Callable
from typing import Any

# By name, since a type checker would take the script bench/torch for it.
torch = importlib.import_module("torch")
nn = torch.nn

LOCAL_BATCH = 64
TOKENS, WIDTH, HEADS = 7, 256, 4


class Block(nn.Module):  # type: ignore[name-defined, misc]
    def __init__(self) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(WIDTH)
        self.split = nn.Linear(WIDTH, 3 * WIDTH)
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.norm2 = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Any) -> Any:
        heads = self.split(self.norm1(x)).view(-1, TOKENS, 3, HEADS, WIDTH // HEADS)
        query, key, value = heads.permute(2, 0, 3, 1, 4).unbind()
        scores = query @ key.transpose(2, 3) / math.sqrt(WIDTH // HEADS)
        x = x + self.merge((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.norm2(x))))


def make_layers(name: str) -> list[object]:
    if name == "transformer":
        tokens = [nn.Flatten(), nn.Unflatten(1, (TOKENS, -1)), nn.Linear(784 // TOKENS, WIDTH)]
        return [*tokens, *(Block() for _ in range(4)), nn.Flatten(), nn.Linear(TOKENS * WIDTH, 10)]
    if name == "mlp":
        return [nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)]
    layers: list[object] = []
    for inputs, outputs in ((1, 16), (16, 32)):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU()]
    return [*layers, nn.Dropout(0.2), nn.Linear(128, 10)]


def time_steps(name: str, steps: int, rank: int, bucket_mib: int) -> dict[str, float]:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    net = nn.Sequential(*make_layers(name))
    sgd = torch.optim.SGD(net.parameters(), lr=1e-4, momentum=0.9, fused=True)
    images, labels = torch.randn(LOCAL_BATCH, 1, 28, 28), torch.randint(10, (LOCAL_BATCH,))

    def train(forward: Callable[[object], object], count: int) -> float:
        torch.distributed.barrier()
        began = time.perf_counter()
        for _ in range(count):
            sgd.zero_grad()
            nn.functional.cross_entropy(forward(images), labels).backward()
            sgd.step()
        return time.perf_counter() - began

    def time_a_step(forward: Callable[[object], object]) -> float:
        train(forward, steps // 4)
        return train(forward, steps) / steps

    # Without communication first, which tells Python's share of the step from DDP's.
    alone = time_a_step(net)
    wrapped = nn.parallel.DistributedDataParallel(
        net, gradient_as_bucket_view=True, broadcast_buffers=False, bucket_cap_mb=bucket_mib
    )
    return {
        "alone_seconds": alone,
        "step_seconds": time_a_step(wrapped),
        "parameters": sum(parameter.numel() for parameter in net.parameters()),
    }


def main(name: str, steps: str, bucket_mib: str) -> None:
    rank, store = int(os.environ["LIMBER_RANK"]), f"file://{os.environ['LIMBER_DIR']}/store"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
    print(json.dumps(time_steps(name, int(steps), rank, int(bucket_mib))))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


main(*sys.argv[1:])
