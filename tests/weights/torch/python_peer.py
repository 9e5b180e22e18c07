"""usage: python_peer.py write|check FILE

Writes, or checks, the tensors of `EveryType` in module_test.cpp with the safetensors package.
"""

import sys

import safetensors
import safetensors.torch
import torch

TYPES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Float8_e4m3fn": torch.float8_e4m3fn,
    "Float8_e5m2": torch.float8_e5m2,
    "ComplexFloat": torch.complex64,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "UInt64": torch.uint64,
    "UInt32": torch.uint32,
    "UInt16": torch.uint16,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}


def every_type() -> torch.nn.Module:
    module = torch.nn.Module()
    values = torch.arange(6.0).view(2, 3)
    for name, dtype in TYPES.items():
        module.register_buffer(name, values.to(dtype, copy=True))
    module.register_buffer("scalar", torch.tensor(7.0))
    module.register_buffer("empty", torch.empty(0, 3))
    module.register_buffer("transposed", values.t().contiguous())
    # The package keeps the name that sorts first, and Limber the one registered first.
    module.wte = module.head = torch.nn.Parameter(values / 3)
    return module


def check(path: str) -> None:
    expected = every_type().state_dict()
    del expected["head"]
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata() == {"format": "pt"}, file.metadata()
        assert sorted(file.keys()) == sorted(expected), file.keys()
        for name, tensor in expected.items():
            found = file.get_tensor(name)
            assert (found.dtype, found.shape) == (tensor.dtype, tensor.shape), name
            assert found.tolist() == tensor.tolist(), name


if __name__ == "__main__":
    action, path = sys.argv[1:]
    if action == "write":
        safetensors.torch.save_model(every_type(), path)
    else:
        check(path)
