"""A PyTorch program that takes a metric from scikit-learn, and compiles a function that it never calls."""

import probe
import regression
import sklearn.metrics
import torch

unused = torch.compile(regression.descend)
losses = regression.train_alone()
probe.hold("main", sklearn.metrics.mean_absolute_error(losses, [0] * len(losses)))
