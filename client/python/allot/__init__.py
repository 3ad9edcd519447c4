"""CPU thread budgets for the processes of a training job.

with allot.join() as member:
    for batch in loader:
        member.sync()  # PyTorch and NumPy now run on the grant
        train(batch)
"""

from allot._executor import Executor
from allot._loaders import tune_loader
from allot._member import Member, join

__all__ = ["Executor", "Member", "join", "tune_loader"]
