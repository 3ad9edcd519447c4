"""A training loop under accelerate, for any number of ranks."""

import probe
import regression
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
rank = accelerator.process_index
model, loader = accelerator.prepare(regression.network(), regression.loader(rank))
probe.hold(f"rank {rank}", regression.train(model, loader, backward=accelerator.backward))
accelerator.end_training()
