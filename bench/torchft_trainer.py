"""torchft's side of scripts/bench resize: one replica group of one process.

usage: torchft_trainer.py STATE_BYTES FILE SHARD LIGHTHOUSE
It behaves as resize_trainer.cpp does. Each replica has a third of every step's samples, chosen by
torchft's step count, so that no restart repeats any.
"""

import importlib
import os
import signal
import sys
import time
from datetime import timedelta

# By name, since a type checker would take the script bench/torch for it.
torch = importlib.import_module("torch")
torchft = importlib.import_module("torchft")
PGTransport = importlib.import_module("torchft.checkpointing.pg_transport").PGTransport

BATCH, SHARDS = 96, 3
TIMEOUT = timedelta(seconds=5)


def main() -> None:
    state_bytes, file, shard, lighthouse = sys.argv[1:]
    torch.set_num_threads(1)
    state = {"weights": torch.ones(int(state_bytes), dtype=torch.int8), "ledger": torch.zeros(2)}
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    leaving: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: leaving.append(number))
    print("ready", flush=True)
    sys.stdin.readline()

    def whole_state() -> object:
        return {"user": {"default": state}, "torchft": manager.state_dict()}

    group = torchft.ProcessGroupGloo(timeout=TIMEOUT)
    manager = torchft.Manager(
        pg=group,
        load_state_dict=state.update,
        state_dict=lambda: state,
        min_replica_size=2,
        timeout=TIMEOUT,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=f"shard{shard}",
        hostname="127.0.0.1",
        heartbeat_interval=timedelta(milliseconds=10),
        # It receives in place, which its manual calls much faster than the default.
        checkpoint_transport=PGTransport(group, TIMEOUT, torch.device("cpu"), whole_state),
        init_sync=False,
    )
    with open(file, "a", buffering=1) as record:
        while not leaving:
            manager.start_quorum()
            time.sleep(0.01)
            gradient = torch.zeros(BATCH)
            gradient[int(shard) :: SHARDS] = 1
            manager.allreduce(gradient).wait()
            if not manager.should_commit():
                continue
            replicas = manager.num_participants()
            counts = (gradient * replicas).round()
            state["ledger"] += torch.stack([(counts == 0).sum(), (counts - 1).relu().sum()])
            state["weights"][-1] += 1
            lost, repeated = (int(count) for count in state["ledger"])
            line = (time.monotonic(), manager.current_step(), replicas, lost, repeated)
            record.write(" ".join(map(str, line)) + "\n")
    manager.shutdown(wait=False)
    os._exit(0)


main()
