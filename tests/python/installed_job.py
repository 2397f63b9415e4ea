"""The user's script of install_test.py: trains on 2 ranks, and compares with one plain process.

With no argument it is a rank. Each argument is a way to start ranks by hand, which it forks.
"""

import copy
import importlib
import os
import socket
import sys
import tempfile

import shardlib
import shardlib.torch as slt
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

RANKS = 2


def train(after_sharding=lambda: None):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 3))
    plain = copy.deepcopy(model)
    batches = torch.randn(2, RANKS, 4, 5)
    slt.fully_shard(model)
    after_sharding()
    optimizer = slt.AdamW(model.parameters(), lr=0.1)
    for batch in batches:
        model(batch[slt.rank()]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    optimizer = torch.optim.AdamW(plain.parameters(), lr=0.1)
    for batch in batches:
        plain(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(dict(model.state_dict()), dict(plain.state_dict()))
    os.write(1, f"trained {slt.rank()}\n".encode())


def set_variables(rank, port):
    os.environ.update(
        RANK=str(rank), WORLD_SIZE=str(RANKS), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
    )


def begin(init_method, rank):
    dist.init_process_group("gloo", init_method=init_method, rank=rank, world_size=RANKS)


def distributed_first(rank, port, _folder):
    set_variables(rank, port)
    variables = dict(os.environ)
    begin("env://", rank)
    train()
    assert variables.items() <= os.environ.items()
    assert "TORCHELASTIC_USE_AGENT_STORE" not in os.environ
    dist.barrier()


def distributed_second(rank, port, _folder):
    set_variables(rank, port)
    train(lambda: begin("env://", rank))
    dist.barrier()


def no_variables(rank, port, _folder):
    begin(f"tcp://127.0.0.1:{port}", rank)
    train()


def no_variables_and_a_file(rank, _port, folder):
    begin(f"file://{folder}/store", rank)
    train()


def no_variables_and_distributed_second(rank, port, _folder):
    train(lambda: begin(f"tcp://127.0.0.1:{port}", rank))


def one_is_absent(rank, port, _folder):
    set_variables(rank, port)
    os.environ["SHARDLIB_TIMEOUT"] = "0.3"
    if rank == 0:
        train()


def two_hosts_and_no_mpi(rank, _port, _folder):
    os.environ.update(
        OMPI_COMM_WORLD_RANK=str(rank), OMPI_COMM_WORLD_SIZE="2", OMPI_COMM_WORLD_LOCAL_SIZE="1"
    )
    os.environ["SHARDLIB_C_LIBRARY"] = f"{shardlib.__path__[0]}/lib/libshardlib_c.so"
    train()


def run_rank(rank, way, port, folder):
    try:
        globals()[way](rank, port, folder)
    except shardlib.Error as error:
        os.write(1, f"{type(error).__name__}: {error}\n".encode())


def start_by_hand(way):
    os.write(1, f"== {way}\n".encode())
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        mp.start_processes(run_rank, (way, port, folder), RANKS, start_method="fork")


if __name__ == "__main__":
    if ways := sys.argv[1:]:
        # Every optimizer imports it, which is slow, so the forks share one import.
        importlib.import_module("torch._dynamo")
        for way in ways:
            start_by_hand(way)
    else:
        if dist.is_torchelastic_launched():
            dist.init_process_group("gloo")
        train()
