"""A data-parallel rank, for a launcher that sets PyTorch's rank variables."""

import probe
import regression
import torch

torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
model, loader = regression.network(), regression.loader(rank)
losses = torch.tensor(regression.train(model, loader))
torch.distributed.all_reduce(losses)
probe.hold(f"rank {rank}", losses.tolist())
torch.distributed.destroy_process_group()
